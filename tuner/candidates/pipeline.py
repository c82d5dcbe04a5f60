"""A pipeline for throughput: one stage on each device, cut so that the slowest is as fast as possible."""

from __future__ import annotations

import logging

from trivium.graph.errors import UnsupportedError
from trivium.runtime.plans import groups_of
from trivium.tuner import policy
from trivium.tuner.acceptance import Complexity
from trivium.tuner.candidates.replicas import propose_with_fallback, with_options_of
from trivium.tuner.search import Proposals, Search

logger = logging.getLogger(__name__)


def pipeline(search: Search) -> Proposals:
    costs = search.costs
    if len({device.hardware for device in search.planner.engines}) < 2:
        return
    from trivium.partitioner.pipeline.search import partition_pipeline, stage_loads

    try:
        specialised = search.planner.cheapest()[0]
        problem = costs.problem(specialised, search.support.choices(specialised).favoured)
        plan = partition_pipeline(problem, [device.id for device in problem.devices])
    except UnsupportedError as error:
        logger.info("no pipeline: %s", error)
        return
    if len(plan.subgraphs) > 1 and max(stage_loads(problem, plan)) <= policy.PIPELINE_REACH * search.fastest:
        plan = costs.price(
            specialised, [(device, costs.settings, names) for device, _, names in groups_of(plan)]
        )
        plan = with_options_of(search.candidates[0].plan, plan)
        yield from propose_with_fallback(specialised, plan, Complexity.SPLIT)
