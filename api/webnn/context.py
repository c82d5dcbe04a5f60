"""What WebNN adds to a context: builders, tensors, dispatch, and sharing with wgpu."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from trivium.compiled import Graph, scheduler_of
from trivium.graph.errors import DataError, DeviceError, UnsupportedError
from trivium.partitioner.plan import Plan
from trivium.providers.interface import Device, Store
from trivium.scheduler.residency import home_of
from trivium.scheduler.scheduler import Scheduler
from trivium.tuner.inventory import Inventory, check_selector, matches
from trivium.webnn import checks
from trivium.webnn.built import BuiltGraph
from trivium.webnn.descriptors import DataType, frozen_copy
from trivium.webnn.dispatcher import Dispatcher, Storages
from trivium.webnn.storage import Storage, memory_of
from trivium.webnn.tensor import Tensor, storage_of
from trivium.webnn.timeline import Timeline

if TYPE_CHECKING:
    from trivium.webnn.builder import GraphBuilder
    from trivium.webnn.eager import Eager

R = TypeVar("R")
G = TypeVar("G", bound=Graph)
Tensors = Mapping[str, Tensor]


class Loss(Future[str]):
    """Resolves to the cause when a context is lost. It is false until then, and can be awaited."""

    def __bool__(self) -> bool:
        return self.done()

    def __await__(self) -> Generator[Any, None, str]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


class WebnnContext:
    """Writes, dispatches and reads take effect in the order of the calls."""

    def __init__(self, inventory: Inventory, cache: Store) -> None:
        self._inventory, self._cache = inventory, cache
        self._timeline = Timeline()
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._tensors: weakref.WeakSet[Tensor] = weakref.WeakSet()
        self._dispatchers: weakref.WeakKeyDictionary[Scheduler, Dispatcher] = weakref.WeakKeyDictionary()
        self._lost = Loss()
        self._lost.set_running_or_notify_cancel()
        self._cause: str | None = None
        self._lock = threading.Lock()

    def create_graph_builder(self) -> GraphBuilder:
        """A builder for one graph on this context."""
        from trivium.webnn.builder import GraphBuilder

        return GraphBuilder(self)  # pyright: ignore[reportArgumentType]

    @cached_property
    def eager(self) -> Eager:
        """The builder's operators, applied to tensors one at a time. Reading a result runs what it needs."""
        from trivium.webnn.eager import Eager

        return Eager(self)  # pyright: ignore[reportArgumentType]

    def op_support_limits(self, device: str | Device | None = None) -> dict[str, Any]:
        """The data types and ranks that each operator's operands may have here, by operator and operand.

        With `device`, a kind, provider or id, the answer is for this context's matching devices alone.
        """
        from trivium.webnn.support import support_limits

        return support_limits(self._inventory.allowed if device is None else self._matching(device))

    def create_tensor(
        self,
        shape: Sequence[int],
        data_type: DataType = "float32",
        *,
        readable: bool = True,
        writable: bool = True,
        device: str | Device | None = None,
    ) -> Tensor:
        """A tensor of zeros. It moves to whichever device uses it, unless `device` fixes its place."""
        self._check_alive()
        descriptor = checks.tensor_descriptor(shape, data_type)
        home = self._home if device is None else home_of(self._matching(device)[0])
        storage = Storage(descriptor)
        storage.move(home, keep=False)
        if home is None:
            storage.data = np.zeros(descriptor.shape, descriptor.data_type)
        storage.fixed = device is not None
        return self._tensor(storage, readable, writable)

    def create_constant_tensor(self, data: Any, data_type: DataType | None = None) -> Tensor:
        """A copy of weights, for `builder.constant` and eager operators. Graphs lay it out as suits them."""
        self._check_alive()
        storage = Storage.of(frozen_copy("the constant", data, data_type))
        storage.constant = True
        return self._tensor(storage, readable=False, writable=False)

    def wrap_buffer(
        self, buffer: Any, shape: Sequence[int], data_type: DataType = "float32", *, constant: bool = False
    ) -> Tensor:
        """The caller's `wgpu.GPUBuffer` as a tensor, with no copy. It holds the elements in C order.

        It needs the usage `STORAGE`; `COPY_SRC` to be read, and `COPY_DST` to be written. A `constant`
        is for `builder.constant`, and must keep its contents for as long as graphs use it.
        """
        self._check_alive()
        storage = Storage(checks.tensor_descriptor(shape, data_type))
        storage.home, storage.data = self._gpu, _interop(self._gpu).wrap(buffer, storage.type)
        storage.share()
        storage.constant = constant
        return self._tensor(storage, readable=not constant, writable=not constant)

    @property
    def gpu_device(self) -> Any:
        """The `wgpu.GPUDevice` that this context works on. Contexts on one adapter have the same."""
        return _interop(self._gpu).gpu_device

    def write_tensor(self, tensor: Tensor, data: Any) -> None:
        """Copy an array of the tensor's shape and type, or its bytes. `data` may change once this returns."""
        storage = storage_of(self, tensor, "the tensor")
        if not tensor.writable:
            raise DataError(f"{tensor!r} is not writable. Make one with create_tensor(…, writable=True).")
        array = checks.as_contents(data, storage.type)
        storage = self._overwritable(tensor, storage)
        if storage.shared:
            self._timeline.now(lambda: self._watch([storage], lambda: storage.write(array)))
        elif not self._timeline.soon(lambda: self._watch([storage], lambda: storage.write(array))):
            own = np.array(array, order="C")
            self._timeline.later(lambda: self._attempt([], [storage], lambda: storage.write(own, owned=True)))

    def read_tensor(self, tensor: Tensor, out: Any = None) -> np.ndarray:
        """Wait for earlier work, and return the values: in `out`, or in a new C-ordered array.

        If the dispatch that should have written them failed, its error is raised here.
        """
        storage = storage_of(self, tensor, "the tensor")
        if not tensor.readable:
            raise DataError(f"{tensor!r} is not readable. Make one with create_tensor(…, readable=True).")
        target = None if out is None else checks.as_destination(out, storage.type)
        self._computed(tensor)

        def read() -> np.ndarray:
            if target is None:
                return storage.read()
            np.copyto(target, storage.view())
            return target

        return self._timeline.now(lambda: self._watch([storage], read))

    def dispatch(self, graph: Graph, inputs: Tensors, outputs: Tensors, *, encoder: Any = None) -> None:
        """Queue a run of the graph from and into tensors, and return at once.

        Work on a buffer that the caller can reach is handed to the GPU before this returns, so it is in
        order with the caller's own submits. With `encoder`, a `wgpu.GPUCommandEncoder`, a graph that is
        wholly on the GPU is recorded there instead, and runs when the caller submits it.
        """
        sources, targets = self._checked(graph, inputs, outputs)
        if encoder is not None:
            self._record(graph, sources, targets, outputs, encoder)
            return
        targets = {name: self._overwritable(outputs[name], storage) for name, storage in targets.items()}
        self._submit(graph, sources, targets)

    def prepare(self, graph: Graph, inputs: Tensors, outputs: Tensors) -> Plan:
        """Do now any tuning that dispatching with these tensors needs, and return the plan for them.

        Only new shapes, and tensors fixed on a device that the graph's own plan would not use, need any.
        """
        return self._plan(graph, *self._checked(graph, inputs, outputs))

    @property
    def lost(self) -> Loss:
        """A future for why this context stopped working: it was destroyed, or its tensors' device is gone."""
        return self._lost

    def destroy(self) -> None:
        """Destroy this context with its graphs and tensors. Work that has not started is dropped."""
        self._lose("it was destroyed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def _check_alive(self) -> None:
        if self._cause is not None:
            raise DataError(f"the context is lost, because {self._cause}. Create a new one.")

    def _lose(self, cause: str) -> None:
        with self._lock:
            if self._cause is not None:
                return
            self._cause = cause
            graphs, tensors = list(self._graphs), list(self._tensors)
        for graph in graphs:
            graph.close()
        for tensor in tensors:
            tensor.destroy()
        self.__dict__.pop("eager", None)
        self._lost.set_result(cause)

    def _adopt(self, graph: G) -> G:
        with self._lock:
            self._graphs.add(graph)
        return graph

    def _tensor(self, storage: Storage, readable: bool, writable: bool) -> Tensor:
        tensor = Tensor(self, storage, bool(readable), bool(writable))
        with self._lock:
            self._tensors.add(tensor)
        return tensor

    def _matching(self, device: str | Device) -> list[Device]:
        selector = device.id if isinstance(device, Device) else device
        check_selector("device", str(selector))
        found = [each for each in self._by_preference if matches(selector, each)]
        if not found:
            raise DeviceError(self._inventory.absence(f"device={selector!r}", [selector]))
        return found

    @cached_property
    def _by_preference(self) -> list[Device]:
        favoured = [device for _, tier in self._inventory.preferences() for device in tier]
        return list(dict.fromkeys((*favoured, *self._inventory.allowed)))

    @cached_property
    def _home(self) -> Device | None:
        """Where a new tensor starts. Without a wish from the caller, no engine is imported to decide."""
        wished = self._inventory.has_preference or self._inventory.options.devices is not None
        return home_of(self._by_preference[0]) if wished else None

    @cached_property
    def _gpu(self) -> Device:
        for device in self._by_preference:
            if device.kind == "gpu" and home_of(device) and hasattr(memory_of(device), "wrap"):
                return device
        raise UnsupportedError("this context has no GPU that shares buffers. Create it with gpu_device=.")

    def _computed(self, tensor: Tensor) -> Storage:
        storage = storage_of(self, tensor, "the tensor")
        if storage.deferred:
            self.eager._compute([storage], wait=True)
        return storage

    def _overwritable(self, tensor: Tensor, storage: Storage) -> Storage:
        """The storage to write to. Eager operations that were recorded earlier keep the old one."""
        if not (storage.uses or storage.deferred):
            return storage
        fresh = self._timeline.now(storage.successor) if storage.fixed else Storage(storage.descriptor)
        storage.held, fresh.held, tensor._storage = False, True, fresh
        return fresh

    def _space(self, tensor: Tensor) -> str:
        storage = self._computed(tensor)
        return self._timeline.now(lambda: storage.space)

    def _share_array(self, tensor: Tensor) -> np.ndarray | None:
        """The tensor's own memory, if that is the host's and the caller may both read and write it."""
        storage = self._computed(tensor)

        def share() -> np.ndarray | None:
            storage.raise_error()
            if storage.home is not None or not tensor.readable:
                return None
            storage.share()
            view = storage.data.view()
            view.flags.writeable = tensor.writable
            return view

        return self._timeline.now(share)

    def _share_buffer(self, tensor: Tensor) -> Any:
        storage = self._computed(tensor)
        self._timeline.now(lambda: self._fix_on_gpu([storage]))
        return storage.data.gpu_buffer

    def _fix_on_gpu(self, storages: Iterable[Storage]) -> None:
        for storage in storages:
            storage.raise_error()
            if storage.fixed and storage.space != self._gpu.space:
                raise DataError(
                    f"a {storage.type} tensor is fixed in {storage.space} memory, so it has no buffer on "
                    f"{self._gpu.id}. Create it without device=, and do not share it with the host."
                )
            storage.move(self._gpu)
            storage.share()

    def _forget(self, storage: Storage) -> None:
        """Drop what still refers to a destroyed tensor's data."""
        if self._cause is not None:
            return
        if storage.constant and "eager" in self.__dict__:
            self.eager._forget(storage)

        def release() -> None:
            for dispatcher in self._all_dispatchers() if storage.home else ():
                dispatcher.forget(storage.data)

        if not self._timeline.soon(release):
            self._timeline.later(release)

    def _all_dispatchers(self) -> list[Dispatcher]:
        with self._lock:
            return list(self._dispatchers.values())

    def _dispatcher(self, scheduler: Scheduler) -> Dispatcher:
        with self._lock:
            if scheduler not in self._dispatchers:
                self._dispatchers[scheduler] = Dispatcher()
            return self._dispatchers[scheduler]

    def _checked(self, graph: Graph, inputs: Tensors, outputs: Tensors) -> tuple[Storages, Storages]:
        self._check_alive()
        if not isinstance(graph, Graph):
            raise DataError(f"graph is a {type(graph).__name__}. Pass the result of build or compile.")
        scheduler = scheduler_of(graph)
        if scheduler.tuner.constraints.inventory is not self._inventory:
            raise DataError("the graph belongs to another context. Dispatch it there, or compile it here.")
        sources = checks.storages(self, "input", inputs, graph.inputs)
        targets = checks.storages(self, "output", outputs, graph.outputs)
        if scheduler.tuner.is_open and not checks.named_sizes_agree(
            scheduler.tuner.general, sources, targets
        ):
            checks.storages(
                self, "output", outputs, self._dispatcher(scheduler).output_types(scheduler, sources)
            )
        checks.distinct(sources, targets)
        if waiting := [storage for storage in sources.values() if storage.deferred]:
            self.eager._compute(waiting)
        return sources, targets

    def _bound(
        self, graph: Graph, inputs: Storages, outputs: Storages
    ) -> tuple[Dispatcher, Scheduler, Storages, Storages]:
        """A dispatcher and its arguments, under the model's names and with the graph's own constants."""
        scheduler = scheduler_of(graph)
        if isinstance(graph, BuiltGraph):
            inputs = {**inputs, **graph._resident}
            outputs = {graph._model_outputs[name]: storage for name, storage in outputs.items()}
        checks.buffers(inputs, outputs)
        return self._dispatcher(scheduler), scheduler, inputs, outputs

    def _plan(self, graph: Graph, inputs: Storages, outputs: Storages, *, reported: bool = True) -> Plan:
        dispatcher, scheduler, inputs, outputs = self._bound(graph, inputs, outputs)
        return self._timeline.now(lambda: dispatcher.plan(scheduler, inputs, outputs, reported=reported))

    def _submit(self, graph: Graph, inputs: Storages, outputs: Storages, *, wait: bool = False) -> None:
        shared = any(each.shared and each.home for each in (*inputs.values(), *outputs.values()))
        dispatcher, scheduler, inputs, outputs = self._bound(graph, inputs, outputs)
        run = functools.partial(dispatcher.run, scheduler, inputs, outputs)
        job = functools.partial(self._attempt, list(inputs.values()), list(outputs.values()), run)
        if not (wait or shared):
            self._timeline.later(job)
            return
        self._timeline.now(job)
        # Nobody need ever read a shared buffer through its tensor, so the error cannot wait for that.
        for storage in outputs.values() if shared else ():
            storage.raise_error()

    def _record(
        self, graph: Graph, inputs: Storages, outputs: Storages, tensors: Tensors, encoder: Any
    ) -> None:
        outputs = {name: self._overwritable(tensors[name], storage) for name, storage in outputs.items()}

        def record() -> None:
            for storage in outputs.values():
                storage.error = None
                if storage.data is None:
                    storage.move(self._gpu, keep=False)
            self._fix_on_gpu([*inputs.values(), *outputs.values()])
            dispatcher, scheduler, sources, targets = self._bound(graph, inputs, outputs)
            dispatcher.record(scheduler, sources, targets, encoder)

        self._timeline.now(record)

    def _attempt(self, inputs: list[Storage], outputs: list[Storage], work: Callable[[], None]) -> None:
        """Do work that nobody waits for. Its error goes to whoever reads the outputs."""
        try:
            self._watch([*inputs, *outputs], work)
        except BaseException as error:
            interrupted = not isinstance(error, Exception)
            for storage in outputs:
                storage.error = (
                    DataError("its dispatch was interrupted. Dispatch again.") if interrupted else error
                )
            if interrupted:
                raise

    def _watch(self, storages: Sequence[Storage], work: Callable[[], R]) -> R:
        """Do work on these tensors, and lose the context if it turns out that their device is gone."""
        self._check_alive()
        try:
            return work()
        except DeviceError:
            for home in {storage.home for storage in storages if storage.home}:
                try:
                    memory_of(home).synchronize()
                except DeviceError as error:
                    self._lose(f"{home.label} is gone with the tensors on it: {str(error).rstrip('.')}")
            raise


def _interop(device: Device) -> Any:
    """A memory space with `wrap` and `gpu_device`, whose buffers have `gpu_buffer`."""
    return memory_of(device)
