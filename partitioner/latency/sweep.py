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
_WEIGHT_BITS = 4096
"""Beyond this, a shared weight counts against memory at each use, which is safe but wastes room."""
_TRACKED_REGIONS = 32
"""Each unfinished region keeps states apart, so one that begins among this many is left to the regrouping."""

_Usage = tuple[tuple[int, int], ...]
"""For each pool, the bytes of weights and of the largest working set."""
_Entry = tuple[float, int, int, Any, _Usage]
"""Cost so far, the state, the last choice, the earlier ones as a linked list, and memory use."""
_Field = tuple[int, tuple[float, ...], tuple[float, ...]]
"""Where a tensor's bits start, and the cost of its download from and its upload to each space."""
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

    def __init__(self, start: int, limit: int) -> None:
        self.end, self._limit = start, limit
        self._free: dict[int, list[int]] = {}

    def take(self, bits: int) -> int:
        if free := self._free.get(bits):
            return free.pop()
        self.end += bits
        return self.end - bits

    def give_back(self, shift: int, bits: int) -> None:
        self._free.setdefault(bits, []).append(shift)

    def has_room(self, bits: int) -> bool:
        return self.end < self._limit or bool(self._free.get(bits))


class _Sweep:
    def __init__(
        self, units: Units, memory: Memory, order: Sequence[int], known: Sequence[int], strategy: Strategy
    ) -> None:
        self.units, self.memory, self.order, self.known, self.strategy = units, memory, order, known, strategy
        devices = len(units.ids)
        self.device_bits = (1 << devices) - 1
        self.level_shift = devices
        self.level_bits = ((1 << strategy.levels.bit_length()) - 1) << devices
        self.limited = [device for pool in memory.pools for device in pool.devices]
        start = devices + strategy.levels.bit_length()
        shared = sum(count > 1 for count in memory.users.values()) if self.limited else 0
        weight_bits = len(self.limited) * min(shared, _WEIGHT_BITS // (len(self.limited) or 1))
        self.weight_fields = _Fields(start, start + weight_bits)
        self.fields = _Fields(start + weight_bits, _TRACKED_BITS + weight_bits)
        """For tensors and regions."""
        self.spaces = len(units.spaces)
        self.all_spaces = (1 << self.spaces) - 1
        self.launch = [seconds * strategy.launch_share for seconds in units.launch]
        self.worth = dict(enumerate(self.launch))
        """The most that each bit can save later."""
        self.tensor_fields: dict[int, _Field] = {}
        self.unread = [len(readers) for readers in units.readers]
        self.region_shift: dict[int, int] = {}
        self.region_bits = self.penalty_bits = 0
        self.unplaced = [len(fusion.units) for fusion in units.fusions]
        self.weight_shift: dict[str, int] = {}
        self.unused = Counter(memory.users)
        self.retired: list[tuple[_Fields, int, int]] = []
        """Fields that the current unit is the last to need."""
        self.reserved: set[tuple[int, str]] = set()
        self.limits = [pool.limit for pool in memory.pools]

    def run(self) -> Layout | None:
        beam: list[_Entry] = [(0.0, 0, -1, None, self._reserve())]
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
            return entry[0] - sum(price * used for price, (used, _) in zip(prices, entry[4], strict=True))

        trail = min(beam, key=true_cost)[2:4]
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
        for unit, devices in enumerate(self.units.choices if memory.pools else ()):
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
            if memory.pool_of[device] >= 0 and memory.weights[unit]:
                new = {(device, name) for name in memory.weights[unit]} - counted
                counted |= new
                promised[unit] = memory.pool_of[device], sum(memory.nbytes.get(name, 0) for _, name in new)
        return promised

    def _step(self, unit: int, beam: list[_Entry]) -> list[_Entry]:
        options, reads, watched, arriving = self._track_tensors(unit)
        endings: list[tuple[int, float, int]] = []
        if unit in self.units.fusions_of:
            options, endings = self._track_regions(unit, options, beam)
        demands = self._track_weights(unit) if self.memory.pools else {}
        keep = -1
        for fields, shift, bits in self.retired:
            keep &= ~(((1 << bits) - 1) << shift)
            fields.give_back(shift, bits)
        self.retired.clear()

        launch, closed = self.launch, ~(self.device_bits | self.region_bits)
        known_moves: dict[int, list[_Move]] = {}
        after: dict[int, _Entry] = {}
        for spent, state, last, earlier, usage in beam:
            state |= arriving
            trail, left = (last, earlier), state & closed
            moves = known_moves.get(present := state & watched)
            if moves is None:
                moves = known_moves[present] = self._moves(present, options, reads)
            for device, cost, bits in moves:
                if device == last:
                    total, new = spent + cost, state | bits
                else:
                    total, new = spent + cost + launch[device], left | bits
                if endings:
                    for bit, change, rivals in endings:
                        if new & bit:
                            total, new = total + change, new & ~rivals
                used = usage
                if device in demands:
                    charged = self._charge(unit, device, new, usage, demands[device])
                    if charged is None:
                        continue
                    new, used, rent = charged
                    total += rent
                new &= keep
                if new not in after or total < after[new][0]:
                    after[new] = total, new, device, trail, used
        self.region_bits &= keep
        self.penalty_bits &= keep
        return self._prune(sorted(after.values()))

    def _prune(self, ranked: list[_Entry]) -> list[_Entry]:
        """Drop each state that the cheapest could overtake by paying for all that it lacks, then keep the
        cheapest few of each sort. Free memory has no such price, so levels of it turn the first rule off."""
        if len(ranked) <= 1:
            return ranked
        width, worth = self.strategy.width, self.worth
        apart = self.device_bits | self.level_bits | self.region_bits
        comparable = self.strategy.levels == 1
        least, leader = ranked[0][:2]
        absent, penalties = ~leader, leader & self.penalty_bits
        taken = {leader & apart: 1}
        kept = ranked[:1]
        for entry in ranked[1:]:
            state = entry[1]
            count = taken.get(sort := state & apart, 0)
            if count == width:
                continue
            if comparable and state & penalties == penalties:
                cost, bound, lacking = entry[0], least, state & absent
                while lacking and bound <= cost:
                    bit = lacking.bit_length() - 1
                    bound += worth[bit]
                    lacking ^= 1 << bit
                if bound <= cost:
                    continue
            taken[sort] = count + 1
            kept.append(entry)
        return kept

    def _take_tensor_field(self, tensor: int) -> int:
        downloads, uploads = self.units.downloads[tensor], self.units.uploads[tensor]
        shift, dearest = self.fields.take(self.spaces), max(downloads)
        self.tensor_fields[tensor] = shift, downloads, uploads
        for bit, upload in enumerate(uploads, shift):
            self.worth[bit] = dearest + upload
        return shift

    def _moves(self, state: int, options: list[_Move], reads: list[_Field]) -> list[_Move]:
        """The options with the copies that they need in this state."""
        space_of, moves = self.units.space, options
        for shift, downloads, uploads in reads:
            present = state >> shift & self.all_spaces
            download = 0.0 if present & 1 else downloads[present.bit_length() - 1]
            earlier, moves = moves, []
            for move in earlier:
                device, cost, bits = move
                space = space_of[device]
                if not present >> space & 1:
                    move = device, cost + (download + uploads[space]), bits | (1 | 1 << space) << shift
                moves.append(move)
        return moves

    def _track_tensors(self, unit: int) -> tuple[list[_Move], list[_Field], int, int]:
        """The unit's options with their writes, the fields of the tensors read, all the bits of those
        fields, and the bits of new graph inputs."""
        units, tracked, unread = self.units, self.tensor_fields, self.unread
        costs, space = units.costs[unit], units.space
        reads: list[_Field] = []
        watched = arriving = 0
        if self.spaces == 1:
            return [(device, costs[device], 1 << device) for device in units.choices[unit]], reads, 0, 0
        for tensor in units.reads[unit]:
            readers = len(units.readers[tensor])
            if units.writer[tensor] < 0 and unread[tensor] == readers and self.fields.has_room(self.spaces):
                shift = self._take_tensor_field(tensor)
                arriving |= _holders(units.origin[tensor], units.wanted[tensor]) << shift
            unread[tensor] -= 1
            if field := tracked.get(tensor):
                reads.append(field)
                watched |= self.all_spaces << field[0]
                if not unread[tensor]:
                    self.retired.append((self.fields, tracked.pop(tensor)[0], self.spaces))
                continue
            source = units.source(tensor, self.known)
            shares = [units.copy_cost(tensor, source, 1 << each) / readers for each in range(self.spaces)]
            costs = [cost + shares[space[device]] for device, cost in enumerate(costs)]
        # The host's bit of each tracked tensor. Shifted by a space, these say that the tensors are there.
        written = 0
        delivered: list[tuple[int, int]] = []
        for tensor in units.writes[unit]:
            needed = units.wanted[tensor]
            if unread[tensor] and self.fields.has_room(self.spaces):
                shift = self._take_tensor_field(tensor)
                written |= 1 << shift
                if needed:
                    delivered.append((needed, shift))
            else:
                for reader in units.readers[tensor]:
                    needed |= 1 << space[self.known[reader]]
            if needed:
                copies = [units.copy_cost(tensor, each, needed) for each in range(self.spaces)]
                costs = [cost + copies[space[device]] for device, cost in enumerate(costs)]
        options = [
            (device, costs[device], 1 << device | written << space[device]) for device in units.choices[unit]
        ]
        for needed, shift in delivered:
            options = [
                (device, cost, bits | _holders(space[device], needed) << shift)
                for device, cost, bits in options
            ]
        return options, reads, watched, arriving

    def _track_regions(
        self, unit: int, options: list[_Move], beam: list[_Entry]
    ) -> tuple[list[_Move], list[tuple[int, float, int]]]:
        """The options with the regions that they begin, and for each region that ends here its bit, its
        change of cost and the bits of the regions that it rules out."""
        fusions, shifts = self.units.fusions, self.region_shift
        if len(shifts) >= _TRACKED_REGIONS:
            self._forget_broken_regions(beam)
        room = len(shifts) < _TRACKED_REGIONS
        begun = [0] * len(self.launch)
        ending: list[int] = []
        for index in self.units.fusions_of[unit]:
            if room and self.unplaced[index] == len(fusions[index].units):
                shifts[index] = self.fields.take(1)
                begun[fusions[index].device] |= 1 << shifts[index]
                self.region_bits |= 1 << shifts[index]
                self.penalty_bits |= (fusions[index].change > 0) << shifts[index]
                self.worth[shifts[index]] = max(-fusions[index].change, 0.0)
            self.unplaced[index] -= 1
            if not self.unplaced[index] and index in shifts:
                ending.append(index)
        endings: list[tuple[int, float, int]] = []
        for index in reversed(ending):
            shift = shifts.pop(index)
            rivals = self._crossing(fusions[index].units) if shifts else 0
            endings.append((1 << shift, fusions[index].change, rivals))
            self.retired.append((self.fields, shift, 1))
        return [(device, cost, bits | begun[device]) for device, cost, bits in options], endings

    def _crossing(self, members: Sequence[int]) -> int:
        """The bits of the unfinished regions that hold some of these units but not all."""
        shifts, fusions_of = self.region_shift, self.units.fusions_of
        shared = [other for member in members for other in fusions_of[member] if other in shifts]
        return sum(1 << shifts[other] for other in set(shared) if shared.count(other) < len(members))

    def _forget_broken_regions(self, beam: list[_Entry]) -> None:
        broken = self.region_bits
        for entry in beam:
            broken &= ~entry[1]
        if not broken:
            return
        for index, shift in list(self.region_shift.items()):
            if broken >> shift & 1:
                self.fields.give_back(self.region_shift.pop(index), 1)
        self.region_bits &= ~broken
        self.penalty_bits &= ~broken

    def _track_weights(self, unit: int) -> dict[int, list[tuple[int, int]]]:
        """For each device that the unit could overflow, its weights as pairs of a size and, for a weight that
        other units use too, the bit that says that it is already there."""
        memory, fields, devices = self.memory, self.weight_fields, len(self.limited)
        demands: dict[int, list[tuple[int, int]]] = {device: [] for device in self.limited}
        for name in memory.weights[unit]:
            self.unused[name] -= 1
            if self.unused[name] and name not in self.weight_shift and fields.has_room(devices):
                self.weight_shift[name] = fields.take(devices)
                self.worth.update(enumerate([math.inf] * devices, self.weight_shift[name]))
            shift = self.weight_shift.get(name)
            for place, (device, demand) in enumerate(demands.items()):
                if (device, name) not in self.reserved:
                    demand.append((memory.nbytes.get(name, 0), 0 if shift is None else 1 << shift + place))
            if shift is not None and not self.unused[name]:
                self.retired.append((fields, self.weight_shift.pop(name), devices))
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
        used += added
        if working > largest:
            largest = working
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
