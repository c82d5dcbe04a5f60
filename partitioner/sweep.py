"""Places units one by one in a given order: dynamic programming with a bounded number of states.

A state holds all that the future depends on, as bits of one integer: the device of the open subgraph, the
spaces that hold each live tensor, the regions still unbroken, the shared weights on each device and, roughly,
how full the memory is. Every change of device is a launch. With enough states, and memory to spare, the
result is the best plan whose subgraphs are runs of that order.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trivium.partitioner.memory import Memory
from trivium.partitioner.units import Layout, Units

_TRACKED_BITS = 256
"""Beyond this, tensors are priced against the known plan instead, so that a step's time stays bounded."""

_Usage = tuple[tuple[int, int], ...]
"""For each pool, the bytes of weights and of the largest working set."""
_Entry = tuple[float, Any, _Usage]
"""Cost so far, the choices as a linked list from the last, and memory use."""
_Move = tuple[int, float, int]
"""A device, the cost of running the unit there, and the bits that doing so sets."""


@dataclass(frozen=True)
class Strategy:
    width: int
    """States kept for each device, set of unbroken regions and memory level."""
    launch_share: float = 1.0
    """The part of each launch to charge. Less than all finds plans whose runs merge once regrouped."""
    levels: int = 1
    """How many degrees of memory use are kept apart."""
    prices: tuple[float, ...] = ()
    """Seconds charged for a byte of each pool, so that early units leave room for more valuable ones."""
    keep_room: bool = False
    """Whether to leave room for the weights that the known placement has further on in each pool."""


def sweep(
    units: Units, memory: Memory, order: Sequence[int], known: Sequence[int], strategy: Strategy
) -> Layout | None:
    """The best layout found, or `None` if memory ran out. `known` is a placement that fits."""
    return _Sweep(units, memory, order, known, strategy).run()


class _Fields:
    """Lends out equal runs of bits above those that are already in use."""

    def __init__(self, start: int) -> None:
        self.end = start
        self._free: dict[int, list[int]] = {}

    def take(self, bits: int) -> int:
        if free := self._free.get(bits):
            return free.pop()
        self.end += bits
        return self.end - bits

    def give_back(self, shift: int, bits: int) -> None:
        self._free.setdefault(bits, []).append(shift)

    def has_room(self, bits: int) -> bool:
        return self.end < _TRACKED_BITS or bool(self._free.get(bits))


class _Sweep:
    def __init__(
        self, units: Units, memory: Memory, order: Sequence[int], known: Sequence[int], strategy: Strategy
    ) -> None:
        self.units, self.memory, self.order, self.known, self.strategy = units, memory, order, known, strategy
        devices = len(units.ids)
        self.device_bits = (1 << devices) - 1
        self.level_shift = devices
        self.level_bits = ((1 << strategy.levels.bit_length()) - 1) << devices
        self.fields = _Fields(devices + strategy.levels.bit_length())
        self.spaces = len(units.spaces)
        self.all_spaces = (1 << self.spaces) - 1
        self.launch = [seconds * strategy.launch_share for seconds in units.launch]
        self.worth = dict(enumerate(self.launch))
        """The most that each bit can save later."""
        self.copy_bounds: dict[int, list[float]] = {}
        self.tensor_shift: dict[int, int] = {}
        self.unread = [len(readers) for readers in units.readers]
        self.region_shift: dict[int, int] = {}
        self.region_bits = self.penalty_bits = 0
        self.unplaced = [len(fusion.units) for fusion in units.fusions]
        self.weight_shift: dict[str, int] = {}
        self.unused = Counter(memory.users)
        self.retired: list[tuple[int, int]] = []
        """Fields that the current unit is the last to need."""
        self.reserved: set[tuple[int, str]] = set()
        self.limits = [pool.limit for pool in memory.pools]

    def run(self) -> Layout | None:
        beam: dict[int, _Entry] = {0: (0.0, None, self._reserve())}
        promised = self._promised() if self.strategy.keep_room else {}
        for pool, nbytes in promised.values():
            self.limits[pool] -= nbytes
        for unit in self.order:
            if unit in promised:
                pool, nbytes = promised[unit]
                self.limits[pool] += nbytes
            beam = self._step(unit, beam)
            if not beam:
                return None
        prices = self.strategy.prices

        def true_cost(entry: _Entry) -> float:
            return entry[0] - sum(price * used for price, (used, _) in zip(prices, entry[2], strict=True))

        trail = min(beam.values(), key=true_cost)[1]
        runs: list[int] = []
        from_end = [0] * self.units.count
        for unit in reversed(self.order):
            device, trail = trail
            if not runs or runs[-1] != device:
                runs.append(device)
            from_end[unit] = len(runs)
        return Layout([len(runs) - index for index in from_end], runs[::-1])

    def _reserve(self) -> _Usage:
        """Count from the start the units that have only one pool to go to, so nothing crowds them out."""
        memory = self.memory
        usage = [(0, 0)] * len(memory.pools)
        for unit, costs in enumerate(self.units.costs if memory.pools else ()):
            devices = [device for device, cost in enumerate(costs) if cost < math.inf]
            pool = memory.pool_of[devices[0]]
            if pool < 0 or any(memory.pool_of[device] != pool for device in devices):
                continue
            used, largest = usage[pool]
            for name in memory.weights[unit]:
                if (len(devices) == 1 or memory.users[name] == 1) and (devices[0], name) not in self.reserved:
                    self.reserved.update((device, name) for device in devices)
                    used += memory.nbytes.get(name, 0)
            usage[pool] = used, max(largest, memory.working[unit])
        return tuple(usage)

    def _promised(self) -> dict[int, tuple[int, int]]:
        """For each unit that the known placement has in a pool, that pool and the bytes that it adds."""
        memory, counted = self.memory, set(self.reserved)
        promised: dict[int, tuple[int, int]] = {}
        for unit in self.order:
            device = self.known[unit]
            if memory.pool_of[device] >= 0:
                new = {(device, name) for name in memory.weights[unit]} - counted
                counted |= new
                promised[unit] = memory.pool_of[device], sum(memory.nbytes.get(name, 0) for _, name in new)
        return promised

    def _step(self, unit: int, beam: dict[int, _Entry]) -> dict[int, _Entry]:
        options = [(device, cost, 1 << device) for device, cost in enumerate(self.units.costs[unit])]
        options = [option for option in options if option[1] < math.inf]
        reads: list[tuple[int, int]] = []
        arriving = watched = 0
        if self.spaces > 1:
            options, reads, arriving = self._track_tensors(unit, options)
            for _, shift in reads:
                watched |= self.all_spaces << shift
        endings: list[tuple[int, float, int]] = []
        if unit in self.units.fusions_of:
            options, endings = self._track_regions(unit, options)
        demands = self._track_weights(unit) if self.memory.pools else None
        keep = -1
        for shift, bits in self.retired:
            keep &= ~(((1 << bits) - 1) << shift)
            self.fields.give_back(shift, bits)
        self.retired.clear()

        launch, closed = self.launch, ~(self.device_bits | self.region_bits)
        known_moves: dict[int, list[_Move]] = {}
        after: dict[int, _Entry] = {}
        for state, (spent, trail, usage) in beam.items():
            state |= arriving
            moves = known_moves.get(state & watched)
            if moves is None:
                moves = known_moves[state & watched] = self._moves(state, options, reads)
            for device, cost, bits in moves:
                if state >> device & 1:
                    total, new = spent + cost, state | bits
                else:
                    total, new = spent + cost + launch[device], state & closed | bits
                for bit, change, rivals in endings:
                    if new & bit:
                        total, new = total + change, new & ~rivals
                used = usage
                if demands is not None and demands[device] is not None:
                    charged = self._charge(unit, device, new, usage, demands[device])
                    if charged is None:
                        continue
                    new, used, rent = charged
                    total += rent
                new &= keep
                rival = after.get(new)
                if rival is None or total < rival[0]:
                    after[new] = total, (device, trail), used
        self.region_bits &= keep
        self.penalty_bits &= keep
        return self._prune(after)

    def _prune(self, states: dict[int, _Entry]) -> dict[int, _Entry]:
        """Drop each state that the cheapest could overtake by paying for all that it lacks, then keep the
        cheapest few of each sort. Free memory has no such price, so levels of it turn the first rule off."""
        if len(states) <= 1:
            return states
        width, worth = self.strategy.width, self.worth
        apart = self.device_bits | self.level_bits | self.region_bits
        comparable = self.strategy.levels == 1
        taken: dict[int, int] = {}
        kept: dict[int, _Entry] = {}
        ranked = sorted([(entry[0], state) for state, entry in states.items()])
        least, leader = ranked[0]
        for cost, state in ranked:
            count = taken.get(state & apart, 0)
            if count == width:
                continue
            if comparable and leader != state and not leader & ~state & self.penalty_bits:
                bound, lacking = least, state & ~leader
                while lacking and bound <= cost:
                    bit = lacking.bit_length() - 1
                    bound += worth[bit]
                    lacking ^= 1 << bit
                if bound <= cost:
                    continue
            taken[state & apart] = count + 1
            kept[state] = states[state]
        return kept

    def _take_tensor_field(self, tensor: int) -> int:
        nbytes = self.units.nbytes[tensor]
        if nbytes not in self.copy_bounds:
            download = max(link.cost(nbytes) for link in self.units.downloads)
            self.copy_bounds[nbytes] = [download + link.cost(nbytes) for link in self.units.uploads]
        shift = self.tensor_shift[tensor] = self.fields.take(self.spaces)
        self.worth.update(enumerate(self.copy_bounds[nbytes], shift))
        return shift

    def _moves(self, state: int, options: list[_Move], reads: list[tuple[int, int]]) -> list[_Move]:
        units = self.units
        moves = options
        for tensor, shift in reads:
            present = state >> shift & self.all_spaces
            nbytes = units.nbytes[tensor]
            download = 0.0 if present & 1 else units.downloads[present.bit_length() - 1].cost(nbytes)
            earlier, moves = moves, []
            for move in earlier:
                space = units.space[move[0]]
                if not present >> space & 1:
                    copy = download + units.uploads[space].cost(nbytes) if space else download
                    move = move[0], move[1] + copy, move[2] | (1 | 1 << space) << shift
                moves.append(move)
        return moves

    def _track_tensors(
        self, unit: int, options: list[_Move]
    ) -> tuple[list[_Move], list[tuple[int, int]], int]:
        """The options with their writes, the fields of the tensors read, and the bits of new graph inputs."""
        units, shifts, space = self.units, self.tensor_shift, self.units.space
        reads: list[tuple[int, int]] = []
        arriving = 0
        for tensor in units.reads[unit]:
            untouched = self.unread[tensor] == len(units.readers[tensor])
            if units.writer[tensor] < 0 and untouched and self.fields.has_room(self.spaces):
                shift = self._take_tensor_field(tensor)
                arriving |= _holders(units.origin[tensor], units.wanted[tensor]) << shift
            self.unread[tensor] -= 1
            if tensor in shifts:
                reads.append((tensor, shifts[tensor]))
                if not self.unread[tensor]:
                    self.retired.append((shifts.pop(tensor), self.spaces))
                continue
            source, share = units.source(tensor, self.known), len(units.readers[tensor])
            options = [
                (device, cost + units.copy_cost(tensor, source, 1 << space[device]) / share, bits)
                for device, cost, bits in options
            ]
        for tensor in units.writes[unit]:
            needed = units.wanted[tensor]
            if self.unread[tensor] and self.fields.has_room(self.spaces):
                shift = self._take_tensor_field(tensor)
                options = [
                    (device, cost, bits | _holders(space[device], needed) << shift)
                    for device, cost, bits in options
                ]
            else:
                for reader in units.readers[tensor]:
                    needed |= 1 << space[self.known[reader]]
            if needed:
                options = [
                    (device, cost + units.copy_cost(tensor, space[device], needed), bits)
                    for device, cost, bits in options
                ]
        return options, reads, arriving

    def _track_regions(
        self, unit: int, options: list[_Move]
    ) -> tuple[list[_Move], list[tuple[int, float, int]]]:
        """The options with the regions that they begin, and for each region that ends here its bit, its
        change of cost and the bits of the regions that it rules out."""
        fusions, shifts = self.units.fusions, self.region_shift
        begun = [0] * len(self.launch)
        ending: list[int] = []
        for index in self.units.fusions_of[unit]:
            if self.unplaced[index] == len(fusions[index].units):
                shifts[index] = self.fields.take(1)
                begun[fusions[index].device] |= 1 << shifts[index]
                self.region_bits |= 1 << shifts[index]
                self.penalty_bits |= (fusions[index].change > 0) << shifts[index]
                self.worth[shifts[index]] = max(-fusions[index].change, 0.0)
            self.unplaced[index] -= 1
            if not self.unplaced[index]:
                ending.append(index)
        endings: list[tuple[int, float, int]] = []
        for index in reversed(ending):
            members = fusions[index].units
            shared = Counter(other for member in members for other in self.units.fusions_of[member])
            shift = shifts.pop(index)
            crossing = (other for other, count in shared.items() if count < len(members) and other in shifts)
            endings.append((1 << shift, fusions[index].change, sum(1 << shifts[other] for other in crossing)))
            self.retired.append((shift, 1))
        return [(device, cost, bits | begun[device]) for device, cost, bits in options], endings

    def _track_weights(self, unit: int) -> list[Any]:
        """For each device that could overflow, the unit's weights as pairs of a size and, for a weight that
        other units use too, the bit that says that it is already there."""
        memory, devices = self.memory, len(self.launch)
        demands: list[Any] = [[] if pool >= 0 else None for pool in memory.pool_of]
        for name in memory.weights[unit]:
            self.unused[name] -= 1
            if self.unused[name] and name not in self.weight_shift and self.fields.has_room(devices):
                self.weight_shift[name] = self.fields.take(devices)
                self.worth.update(enumerate([math.inf] * devices, self.weight_shift[name]))
            shift = self.weight_shift.get(name)
            for device, demand in enumerate(demands):
                if demand is not None and (device, name) not in self.reserved:
                    demand.append((memory.nbytes.get(name, 0), 0 if shift is None else 1 << shift + device))
            if shift is not None and not self.unused[name]:
                self.retired.append((self.weight_shift.pop(name), devices))
        return demands

    def _charge(
        self, unit: int, device: int, state: int, usage: _Usage, demand: list[tuple[int, int]]
    ) -> tuple[int, _Usage, float] | None:
        """The state, memory use and rent with the unit on the device; `None` if it does not fit."""
        pools, pool = self.memory.pools, self.memory.pool_of[device]
        used, largest = usage[pool]
        working = self.memory.working[unit]
        added = 0
        for nbytes, bit in demand:
            if not state & bit:
                added, state = added + nbytes, state | bit
        if not added and working <= largest:
            return state, usage, 0.0
        used, largest = used + added, max(largest, working)
        if used + largest > self.limits[pool]:
            return None
        usage = (*usage[:pool], (used, largest), *usage[pool + 1 :])
        if self.strategy.levels > 1:
            fullness = sum(sum(held) / (own.limit + 1) for held, own in zip(usage, pools, strict=True))
            level = int(fullness / len(pools) * self.strategy.levels)
            state = state & ~self.level_bits | level << self.level_shift
        return state, usage, added * self.strategy.prices[pool]


def _holders(source: int, wanted: int) -> int:
    """The spaces that hold a tensor once it has gone from its source to where the caller wants it."""
    return 1 << source | (wanted | 1 if wanted & ~(1 << source) else 0)
