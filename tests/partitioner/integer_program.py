"""The exact optimum of a small placement problem, as an integer program."""

import itertools

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

from trivium.providers.interface import HOST


class Program:
    def __init__(self):
        self.costs, self.upper, self.integer = [], [], []
        self.entries, self.floors = [], []

    def variable(self, cost=0.0, upper=1, integer=False):
        self.costs.append(cost)
        self.upper.append(upper)
        self.integer.append(integer)
        return len(self.costs) - 1

    def at_least(self, floor, plus=(), minus=(), weighted=()):
        terms = [*((1, each) for each in plus), *((-1, each) for each in minus), *weighted]
        self.entries += [(factor, len(self.floors), variable) for factor, variable in terms]
        self.floors.append(floor)

    def equal(self, value, plus, minus=()):
        self.at_least(value, plus, minus)
        self.at_least(-value, minus, plus)

    def solve(self):
        factors, rows, columns = zip(*self.entries, strict=True)
        matrix = coo_array((factors, (rows, columns)), shape=(len(self.floors), len(self.costs)))
        result = milp(
            self.costs,
            constraints=LinearConstraint(matrix, self.floors, np.inf),
            integrality=self.integer,
            bounds=Bounds(0, self.upper),
            options={"mip_rel_gap": 1e-7},
        )
        assert result.success, result.message
        return result


def optimum(problem):
    """Regions must not overlap on one device, and must not be slower than their operations' sum."""
    program = Program()
    on = {
        task.name: {
            device.id: program.variable(task.costs.get(device.id, 0), device.id in task.costs, integer=True)
            for device in problem.devices
        }
        for task in problem.tasks
    }
    for choices in on.values():
        program.equal(1, choices.values())
    _copies(program, problem, on)
    _memory(program, problem, on)
    _subgraphs(program, problem, on)
    return program.solve().fun


def _copies(program, problem, on):
    """A tensor is uploaded once to each space that needs it, and downloaded once if it leaves its own."""
    spaces = {device.space for device in problem.devices}
    always = program.variable()
    program.equal(1, [always])

    def within(task, space):
        return [on[task.name][device.id] for device in problem.devices if device.space == space]

    def fixed(places, name, space):
        return [always] if places.get(name) == space else []

    writers = {name: task for task in problem.tasks for name in task.writes}
    for name in (*problem.inputs, *writers):
        for space in spaces - {HOST}:
            made = within(writers[name], space) if name in writers else fixed(problem.inputs, name, space)
            needs = [within(task, space) for task in problem.tasks if name in task.reads]
            needs += [fixed(problem.outputs, name, space)] * (name in problem.outputs)
            upload = program.variable(problem.links[HOST, space].cost(problem.nbytes[name]))
            download = program.variable(problem.links[space, HOST].cost(problem.nbytes[name]))
            for needed in needs:
                program.at_least(0, [upload, *made], needed)
                program.at_least(0, [download, *needed], made)


def _memory(program, problem, on):
    for device in problem.devices:
        if device.memory is None:
            continue
        held = {name: program.variable() for task in problem.tasks for name in task.weights}
        room = program.variable(upper=np.inf)
        for task in problem.tasks:
            here = on[task.name][device.id]
            working = sum(problem.nbytes[name] for name in {*task.reads, *task.writes})
            program.at_least(0, [room], weighted=[(-working, here)])
            for name in task.weights:
                program.at_least(0, [held[name]], [here])
        program.at_least(-device.memory, minus=[room], weighted=[(-problem.nbytes[n], held[n]) for n in held])


def _subgraphs(program, problem, on):
    """A subgraph is named by its first task. Every task has a time, which those of one subgraph share, and
    which rises along every edge between two subgraphs: so there is no cycle."""
    names = [task.name for task in problem.tasks]
    writers = {name: task.name for task in problem.tasks for name in task.writes}
    edges = sorted({(writers[n], task.name) for task in problem.tasks for n in task.reads if n in writers})
    ids, count = [device.id for device in problem.devices], len(names)
    leads = {name: {device: program.variable(problem.launch[device]) for device in ids} for name in names}
    time = {name: program.variable(upper=count - 1) for name in names}
    same = {}
    for index, name in enumerate(names):
        for other in names[:index]:
            same[other, name] = together = program.variable(integer=True)
            for one, two in ((name, other), (other, name)):
                program.at_least(-count, [time[one]], [time[two]], [(-count, together)])
                for device in ids:
                    program.at_least(-1, [on[one][device]], [on[two][device], together])
        for device in ids:
            earlier = [same[other, name] for other in names[:index]]
            program.at_least(0, [leads[name][device], *earlier], [on[name][device]])
    for one, two, three in itertools.combinations(names, 3):
        sides = [same[one, two], same[one, three], same[two, three]]
        for side in range(3):
            program.at_least(-1, [sides[side]], sides[:side] + sides[side + 1 :])
    for writer, reader in edges:
        program.at_least(1, [time[reader], same[writer, reader]], [time[writer]])
    for region in problem.regions:
        tasks = [task for task in problem.tasks if task.name in region.operations]
        whole = program.variable(region.seconds - sum(task.costs[region.device] for task in tasks))
        for task in tasks:
            program.at_least(0, [on[task.name][region.device]], [whole])
        for task in tasks[1:]:
            program.at_least(0, [same[tasks[0].name, task.name]], [whole])
    # Implied, but it speeds the solver: a device is launched at least as often as any path enters it.
    for device in ids:
        entries = {name: program.variable(upper=count) for name in names}
        for name in names:
            program.at_least(0, [entries[name]], [on[name][device]])
            program.at_least(0, [leads[other][device] for other in names], [entries[name]])
        for writer, reader in edges:
            program.at_least(0, [entries[reader]], [entries[writer]])
            program.at_least(0, [entries[reader], on[writer][device]], [entries[writer], on[reader][device]])
