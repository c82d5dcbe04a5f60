"""What a provider implements, and the plain data that it exchanges with the layers above."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from trivium.graph.errors import UnsupportedError
from trivium.graph.quantisation.recipe import Quantisation

if TYPE_CHECKING:
    import numpy as np

    from trivium.graph.model import Model, ValueType
    from trivium.graph.state.caches import Cache

Kind = Literal["cpu", "gpu", "npu"]
KINDS: tuple[Kind, ...] = ("cpu", "gpu", "npu")
Precision = Literal["f32", "bf16", "f16"]

HOST = "host"
"""The memory space of numpy arrays, which all CPU engines share."""


@dataclass(frozen=True)
class Device:
    """One engine on one piece of hardware."""

    id: str
    kind: Kind
    provider: str
    name: str = ""
    emulated: bool = False
    """A stand-in: it runs the real code path on the CPU and says nothing about the real thing's speed."""
    space: str = HOST
    """Where its tensors live."""
    hardware: str = "cpu"
    """Devices with the same value compete for the same silicon. A stand-in's is `"cpu"`."""
    integrated: bool = False
    memory: int | None = None
    """Bytes available for weights and tensors, if limited and known."""
    precisions: tuple[Precision, ...] = ("f32",)
    """What it can compute float32 operations in, most exact first."""
    role: Literal["engine", "reference", "last-resort"] = "engine"
    engine_version: str = ""
    driver: str = ""
    capabilities: tuple[tuple[str, str], ...] = ()
    """Features and limits that only its provider reads, so that support can be judged without the device."""
    shapes: Literal["open", "static"] | None = None
    """Whether it compiles subgraphs with open dimensions. `None` is open in `HOST`, and static elsewhere."""
    on_request: bool = False
    """Too slow to be worth trying, so it is used only where the caller gives its id."""
    isolated: bool = False
    """It runs in a child process. The context sets this; a provider never sees it set."""

    @property
    def memory_pool(self) -> tuple[str, int | None]:
        """Equal for devices that draw on the same `memory`, as two engines on one card do."""
        return self.space if self.hardware == "cpu" else self.hardware, self.memory

    @property
    def takes_open_shapes(self) -> bool:
        return self.space == HOST if self.shapes is None else self.shapes == "open"

    @property
    def label(self) -> str:
        """The id as reports show it."""
        return f"{self.id} (emulated)" if self.emulated else self.id


@dataclass(frozen=True)
class Missing:
    """A device or engine that this machine lacks."""

    what: str
    cause: str
    fix: str


@dataclass(frozen=True)
class Settings:
    """How an engine compiles one subgraph. The defaults are the engine's own at full precision."""

    precision: Precision | None = None
    """`None` is the first of the device's precisions."""
    threads: int | None = None
    concurrency: int = 1
    """How many requests will be in flight at once. Above 1, the engine should favour throughput."""
    options: tuple[tuple[str, str], ...] = ()
    """Choices that only the provider understands, as `Provider.variants` offers them."""
    quantisation: Quantisation | None = field(default=None, repr=False)
    """The runtime writes this into the subgraph, as QuantizeLinear pairs. A provider never sees it set."""


class Store(Protocol):
    """Bytes remembered between processes. Any entry may vanish; none comes back damaged."""

    def get(self, kind: str, key: str) -> bytes | None: ...

    def put(self, kind: str, key: str, data: bytes) -> None: ...


@dataclass(frozen=True)
class Effort:
    """What a compile may spend, and where it may remember what it learns."""

    tuning_seconds: float = 0.0
    """Time for the provider's own search, such as timing kernel variants."""
    store: Store | None = None
    key: str | None = None
    """Identifies the subgraph with its weights. Set where keeping a compiled blob is worthwhile, as it is on
    any accelerator; the provider adds the settings and its own versions."""


class Buffer(Protocol):
    """A tensor in a memory space other than the host's.

    Its type is static, unless the device takes open shapes. A buffer of an open type has the shape of what
    was last uploaded or computed into it.
    """

    @property
    def type(self) -> ValueType: ...


class Memory(ABC):
    """A memory space. Uploads, launches and downloads take effect in the order of the calls."""

    @abstractmethod
    def allocate(self, type: ValueType) -> Buffer:
        """A zeroed buffer, freed when the last reference goes."""

    @abstractmethod
    def upload(self, array: np.ndarray, buffer: Any) -> None:
        """Copy an array of the buffer's type, with any strides. The array may change once this returns."""

    @abstractmethod
    def download(self, buffer: Any) -> np.ndarray:
        """Wait for the work that writes the buffer, and return a fresh C-ordered array."""

    def download_all(self, buffers: Sequence[Any]) -> list[np.ndarray]:
        """`download` for each, which a space may do in one wait."""
        return [self.download(buffer) for buffer in buffers]

    def shapes(self, buffers: Sequence[Any]) -> list[tuple[int, ...]]:
        """Of what the buffers hold. A space that takes open shapes can usually tell without a download."""
        return [each.type.sizes if each.type.is_static else self.download(each).shape for each in buffers]

    def synchronize(self) -> None:  # noqa: B027 - spaces whose launches block have nothing to wait for
        """Wait for all work launched so far."""


class Launch(ABC):
    """A subgraph bound to its buffers. One thread calls it at a time."""

    @abstractmethod
    def __call__(self) -> None:
        """Start the work. It may still be running when this returns."""

    def record(self, encoder: Any) -> None:
        """Add the work to the caller's command encoder instead of starting it."""
        raise UnsupportedError("this device cannot record into a command encoder. Use devices=['wgpu'].")


class HostExecutable(ABC):
    """A subgraph compiled for a device in the `HOST` space. Dropping it frees it."""

    @abstractmethod
    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Map the model's inputs to its outputs, both by position. Safe from many threads.

        Input arrays are C-ordered, may be read-only and are never changed. Output arrays are plain,
        writable, C-ordered and share memory with nothing. A sequence is a list; an absent optional is `None`.
        """

    def appending(self, caches: Sequence[Cache]) -> HostExecutable | None:
        """The same work, but appending to all of these caches in place, if the engine can.

        Each of their inputs and outputs is then a `GrowingArray`.
        """
        return None

    def remember(self, store: Store, key: str) -> None:  # noqa: B027 - most engines have nothing to keep
        """Keep whatever makes a later compile with `Effort(store=store, key=key)` faster."""


class DeviceExecutable(ABC):
    """A subgraph compiled for a device with its own memory space, weights already there."""

    @abstractmethod
    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Launch:
        """Prepare to run from and into these buffers, by position.

        Input buffers may repeat and are never changed; each output buffer is distinct from all others.
        Different launches of one executable may be called from different threads.
        """

    def appending(self, caches: Sequence[Cache]) -> DeviceExecutable | None:
        """The same work, but appending to all of these caches in place, if the engine can.

        Each of their output buffers then shares the input's memory, and the input keeps its own length. Such
        buffers are only downloaded, or given to an appending executable of the same memory space.
        """
        return None

    def remember(self, store: Store, key: str) -> None:  # noqa: B027 - most engines have nothing to keep
        """Keep whatever makes a later compile with `Effort(store=store, key=key)` faster."""


Executable = HostExecutable | DeviceExecutable


class Provider(ABC):
    """An engine. Constructing one is cheap, and imports nothing heavy.

    No engine exception leaves a provider: what cannot be compiled raises `UnsupportedError`, values that
    an operation rejects raise `DataError`, and device loss or lack of memory raises `DeviceError`.
    """

    name: str

    @abstractmethod
    def devices(self, emulate: bool) -> Sequence[Device | Missing]:
        """What is here and what is not. Stand-ins are listed only with `emulate`."""

    @abstractmethod
    def support(self, device: Device, model: Model) -> Mapping[str, str]:
        """Why the device cannot run an operation exactly, by operation name. It runs all the others.

        The device may come from another machine's profile: then the answer rests on its description.
        """

    def known_faults(self, device: Device, model: Model) -> Mapping[str, str]:
        """The part of `support` that a successful `compile` would not show, where that is quicker to tell."""
        return self.support(device, model)

    @abstractmethod
    def compile(self, device: Device, model: Model, settings: Settings, effort: Effort) -> Executable:
        """Compile supported operations. Each output is distinct, and is written by one of them."""

    def memory(self, device: Device) -> Memory:
        """The device's memory space. Needed only for devices outside `HOST`."""
        raise NotImplementedError(f"{device.id} has no memory space of its own")

    def variants(self, device: Device, model: Model) -> Sequence[Settings]:
        """Full-precision settings, other than the default, that are worth racing, most promising first."""
        return ()

    def time_operations(
        self, device: Device, model: Model, settings: Settings, inputs: Sequence[Any]
    ) -> Mapping[str, float] | None:
        """Seconds by operation name from the engine's own timers, on host inputs; `None` if it has none.

        An operation that was fused into another is absent.
        """
        return None
