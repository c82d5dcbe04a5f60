"""Names plans by what sets them apart."""

from __future__ import annotations

from collections import Counter

from trivium.partitioner.plan import Plan, Subgraph
from trivium.runtime.specialised import SpecialisedModel


def by_placement(specialised: SpecialisedModel, plan: Plan) -> str:
    """The device with the most operations, and what each other one takes from it."""
    counts = Counter(plan.placement.values()).most_common()
    parts = [counts[0][0].label if counts else "constants"]
    for device, count in counts[1:]:
        first = next(each.operations[0] for each in plan.subgraphs if each.device == device)
        parts.append(f"{device.label} for {first if count == 1 else f'{count} operations from {first}'}")
    remarks = [f"{len(plan.subgraphs)} subgraphs"] * (len(plan.subgraphs) > 1)
    remarks += [f"{len(specialised.rewrites)} rewritten"] * bool(specialised.rewrites)
    remarks += ["unfolded"] * (not specialised.folded)
    return ", ".join([" + ".join(parts), *remarks])


def by_settings(specialised: SpecialisedModel, plan: Plan, *, staged: bool = False) -> str:
    """Each device with the settings that are not its default. `staged` subgraphs are a pipeline's."""
    names = [_with_settings(subgraph) for subgraph in plan.subgraphs]
    name = f"a pipeline of {', then '.join(names)}" if staged else " + ".join(dict.fromkeys(names))
    return (name or "constants") + " for fixed shapes" * specialised.fixed


def _with_settings(subgraph: Subgraph) -> str:
    settings = subgraph.settings
    changes = [f"precision={settings.precision}"] * (settings.precision is not None)
    changes += [str(settings.quantisation)] * (settings.quantisation is not None)
    changes += [f"concurrency={settings.concurrency}"] * (settings.concurrency > 1)
    changes += [f"threads={settings.threads}"] * (settings.threads is not None)
    changes += ["=".join(option) for option in settings.options]
    return subgraph.device.label + (f" with {' and '.join(changes)}" if changes else "")
