"""What costs alone say of a stream's steps, before any plan for them is compiled."""

from __future__ import annotations

import logging

from trivium.graph.errors import UnsupportedError
from trivium.graph.state.caches import find_caches
from trivium.graph.symbolic import infer_sizes
from trivium.partitioner.plan import Plan
from trivium.partitioner.state import state_homes
from trivium.runtime.specialised import Shapes, SpecialisedModel
from trivium.tuner.tuner import Tuner
from trivium.tuner.workload import Constraints

logger = logging.getLogger(__name__)


def token_spaces(tuner: Tuner, counter: str, prompt: Shapes) -> dict[str, str]:
    """Where the tokens after a prompt of these shapes are expected to keep each state."""
    symbolic, added = infer_sizes(tuner.general).shapes, prompt[counter][1]
    # The prompt's own last position stands for them, since the mask then stays as it is.
    shapes = {name: list(shape) for name, shape in prompt.items()}
    for name, shape in shapes.items():
        for axis, size in enumerate(symbolic.get(name, ())):
            if size == symbolic[counter][1]:
                shape[axis] = 1
    for cache in find_caches(tuner.general, tuner.source.carried):
        shapes[cache.input][cache.axis] += added - 1
    specialised = tuner.specialise({name: tuple(shape) for name, shape in shapes.items()}, None)
    plan = _cheapest(tuner.constraints, specialised)
    homes = state_homes(specialised.movable, plan.subgraphs) if plan else {}
    return {each.input: space for each, space in homes.items()}


def may_want_chunks(constraints: Constraints) -> bool:
    """Whether the caller's options or profile could give steps to a device that takes only static shapes."""
    options, inventory = constraints.options, constraints.inventory
    if options.plan is not None:
        return options.plan.shapes is not None
    if constraints.starts_on_reference:
        return False
    if inventory.has_preference and not options.pin:
        return constraints.prefers_static_device
    return any(not device.takes_open_shapes for device in inventory.allowed)


def wants_chunks(tuner: Tuner, chunk: Shapes, count: int, whole: Shapes) -> bool:
    """Whether a device that takes only static shapes should read a step, as so many chunks."""
    constraints = tuner.constraints
    if (saved := constraints.options.plan) is not None:
        return all(chunk.get(name) == tuple(shape) for name, shape in (saved.shapes or {}).items())
    plan = _cheapest(constraints, tuner.specialise(chunk, {}))
    if plan is None or all(each.device.takes_open_shapes for each in plan.subgraphs):
        return False
    rival = (
        None if constraints.prefers_static_device else _cheapest(constraints, tuner.specialise(whole, None))
    )
    return rival is None or count * plan.predicted < rival.predicted


def _cheapest(constraints: Constraints, specialised: SpecialisedModel) -> Plan | None:
    from trivium.tuner.planner import Planner

    try:
        return Planner(constraints, specialised).cheapest()[1]
    except UnsupportedError as error:
        logger.debug("there is no plan for such a step: %s", error)
        return None
