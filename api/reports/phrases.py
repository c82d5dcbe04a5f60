"""The tuner's and the scheduler's typed reasons, put into words."""

from __future__ import annotations

from trivium.reports.wording import rate
from trivium.scheduler.throughput import Plain, ThroughputReport
from trivium.tuner.reasons import Outcome
from trivium.tuner.report import Trial, TuningReport

_OUTCOMES = {
    Outcome.UNFINISHED: "not finished",
    Outcome.WON: "won",
    Outcome.SLOWER: "slower",
    Outcome.TIED: "no faster beyond the noise",
    Outcome.TOO_LITTLE_FASTER: "too little faster for its error",
    Outcome.WRONG: "rejected: {}",
    Outcome.INEXACT: "rejected: {}, and the model's quantisers would amplify any difference",
    Outcome.TOO_CLOSE: "too close to the tolerance",
    Outcome.NEEDS_TOLERANCE: "needs tolerance={}",
    Outcome.UNCOMPILABLE: "failed to compile: {}",
    Outcome.FAILED: "failed: {}",
    Outcome.BUDGET_SPENT: "not run: the budget was spent",
    Outcome.BUDGET_TOO_SMALL: "not run: the rest of the budget would not cover it",
    Outcome.NO_MEMORY: "not run: there is too little memory to hold the weights again",
    Outcome.DEVICE_LOST: "not run: {} has failed",
    Outcome.MOSTLY_REFUSED: "not run: too much of the model is refused",
    Outcome.HOPELESS: "not run: estimated to be far too slow",
    Outcome.NO_REGION_GAINS: "not run: no region gains within the tolerance",
}
_AS_A_SENTENCE = {
    Outcome.WRONG: "it failed verification: {}",
    Outcome.INEXACT: "{}, and the model's quantisers would amplify that",
}
_PLAIN = {
    Plain.TOO_BRIEF: "map runs this plan on the caller's thread: its requests are too brief to hand over.",
    Plain.TOO_LITTLE_WORK: "map runs this plan, {} requests at a time: it has not had enough work to repay "
    "tuning for throughput.",
    Plain.MAY_NOT_MEASURE: "map runs this plan, {} requests at a time: budget=0, a saved plan, a profile or "
    "a fork rules out measuring anything else.",
}


def outcome(trial: Trial) -> str:
    return _OUTCOMES[trial.outcome].format(trial.detail)


def origin(tuning: TuningReport) -> str:
    saved = f": {tuning.saved_as}" * bool(tuning.saved_as)
    return tuning.origin.value + saved + ", and taken from the cache" * tuning.cached


def batching(report: ThroughputReport | None) -> list[str]:
    if report is None or report.batches is None:
        return []
    if report.why_unmerged is not None:
        return [f"Each request runs alone, because {report.why_unmerged}."]
    requests = {size: size * batch.runs for size, batch in report.batches.items()}
    total, most = sum(requests.values()), max(requests, default=1)
    merged = f"{total - requests.get(1, 0):,} of {total:,} requests ran in merged batches"
    rates = " In the rates above, a request is a whole batch." * report.timed_on_batches
    return [f"{merged}, of up to {most}.{rates}" if most > 1 else f"{merged}.{rates}"]


def throughput(report: ThroughputReport | None) -> list[str]:
    """What `map` uses, and why each other candidate lost."""
    if report is None or report.tuning is None:
        return [_PLAIN[report.plain].format(report.width)] if report and report.plain else []
    parts = "; ".join(f"{name}, {rate(seconds)}" for name, seconds in report.replicas)
    how = f"{len(report.replicas)} replicas, fed by expected finish time: " * (len(report.replicas) > 1)
    used = {name for name, _ in report.replicas}
    losers = (
        each for each in report.tuning.trials if each.outcome is not Outcome.WON and each.label not in used
    )
    return [
        f"map uses {how}{parts} ({origin(report.tuning)}).",
        *(f"map has left {device} for now, because {why}" for device, why in report.avoided.items()),
        *(f"map does not use {each.label}: {_loss(each, report.tuning)}." for each in losers),
    ]


def _loss(trial: Trial, tuning: TuningReport) -> str:
    if trial.outcome in _AS_A_SENTENCE:
        return _AS_A_SENTENCE[trial.outcome].format(trial.detail)
    if trial.measured is None or tuning.measured is None:
        return outcome(trial).rstrip(".")
    return f"{outcome(trial)}, at {rate(trial.measured)} against {rate(tuning.measured)}"
