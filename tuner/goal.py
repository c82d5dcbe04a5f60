"""The caller's accuracy goal, and whether some answers meet it with a margin for their number."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import msgspec
import numpy as np

from trivium.graph.errors import DataError
from trivium.graph.model import Model
from trivium.tuner import policy

Outputs = Mapping[str, Any]
Acceptable = Callable[[Outputs, Outputs], object]
Spec = dict[str, dict[str, float]]
"""The least value by output and metric. The empty name stands for every output."""

_RANGES = {"cosine": (0.0, 1.0), "top1": (0.0, 1.0), "snr": (0.0, math.inf)}
_EXAMPLES = "{'cosine': 0.99}, {'top1': 0.99}, {'snr': 30}, the same by output name, or a function"
_NORMAL_QUANTILE = 1.645
"""Each end of an interval is passed one time in twenty."""
_MOST_DECIBELS = 300.0
_MOST_ROWS = 0.5
_USUAL_DECIBELS = 20.0
"""About what int8 leaves of a network's signal."""


class Score(msgspec.Struct, frozen=True):
    """How a plan did on the part of the goal that it came nearest to missing."""

    metric: str
    output: str
    value: float
    low: float
    high: float
    """The interval in which the value on all such inputs probably lies."""
    least: float
    samples: int
    share: float
    """The part of the allowed error that it takes, margin included. The shares of regions add as squares."""

    @property
    def is_met(self) -> bool:
        return self.share <= 1

    def __str__(self) -> str:
        value, low, high, least = (
            _figure(self.metric, each) for each in (self.value, self.low, self.high, self.least)
        )
        subject = f"{self.metric} of {self.output!r}" if self.output else self.metric
        return f"{subject} {value} ({low} to {high}), for a goal of {least}"


@dataclass
class Observation:
    """Of one answer. A loss is 0 where nothing is lost."""

    losses: dict[tuple[str, str], float] = field(default_factory=dict)
    """By output and metric."""
    shifts: dict[str, float] = field(default_factory=dict)
    """For `top1`, by output: how far the gap between the reference's two best classes has moved."""
    noise: float = 0.0
    """The worst output's error over its signal, in power."""
    is_gross: bool = False
    """Whether it is so far out that it counts against the plan by itself."""
    is_doubtful: bool = False
    """Whether most of its labels differ. That proves nothing: a sound plan changes one now and then."""


@dataclass(frozen=True)
class AccuracyGoal:
    spec: Spec = field(default_factory=dict)
    function: Acceptable | None = None

    @classmethod
    def parse(cls, given: Any) -> AccuracyGoal:
        if isinstance(given, AccuracyGoal):
            return given
        if callable(given):
            return cls(function=given)
        if not isinstance(given, Mapping) or not given:
            raise DataError(f"accuracy is {given!r}; expected {_EXAMPLES}.")
        spec: Spec = {}
        for key, value in given.items():
            output, metrics = (key, value) if isinstance(value, Mapping) and value else ("", {key: value})
            for metric, least in metrics.items():
                if metric not in _RANGES or not isinstance(output, str):
                    raise DataError(f"accuracy has {metric!r}, which is no metric; expected {_EXAMPLES}.")
                low, high = _RANGES[metric]
                number = float(least) if isinstance(least, Real) and not isinstance(least, bool) else math.nan
                if not (low < number <= high and math.isfinite(number)):
                    unit = "decibels above 0" if metric == "snr" else "a number above 0, and at most 1"
                    raise DataError(f"accuracy has {metric!r}: {least!r}; expected {unit}.")
                spec.setdefault(output, {})[metric] = number
        return cls(spec)

    def check_model(self, model: Model) -> None:
        for output, metrics in self.spec.items():
            if output and output not in model.outputs:
                raise DataError(f"accuracy names {output!r}, but the outputs are {list(model.outputs)}.")
            names = [output] if output else model.outputs
            for metric in metrics:
                if not any(metric in self.metrics_for(name, model) for name in names):
                    types = ", ".join(str(model.types[name]) for name in names)
                    raise DataError(
                        f"accuracy has {metric!r}, which means nothing for {types}. "
                        "cosine and top1 need a last axis with several values; snr takes any floats."
                    )

    def metrics_for(self, output: str, model: Model) -> dict[str, float]:
        """The least value of each metric that means something for this value of the model."""
        dtype, shape = model.types[output].dtype, model.types[output].shape
        metrics = self._metrics(output).items()
        return {name: least for name, least in metrics if dtype is not None and _applies(name, dtype, shape)}

    @property
    def decibels(self) -> float:
        """The signal over the noise that would about meet it. For `top1` or a function, that is a guess."""
        noises = [
            _loss_at(metric, least) * (2 if metric == "cosine" else 1)
            for metrics in self.spec.values()
            for metric, least in metrics.items()
            if metric != "top1"
        ]
        return _value_at("snr", min(*noises, 0.5)) if noises else _USUAL_DECIBELS

    def scaled(self, share: float) -> AccuracyGoal:
        """The goal that allows only this part of the error, as `Score.share` counts it."""

        def least(metric: str, value: float) -> float:
            return _value_at(metric, _loss_at(metric, value) * (share if metric == "top1" else share**2))

        return AccuracyGoal({name: {m: least(m, own[m]) for m in own} for name, own in self.spec.items()})

    def observe(self, answer: Outputs, expected: Outputs) -> Observation:
        """An output that no metric applies to has no entry. It is for the caller to hold to the tolerance."""
        seen = Observation()
        for name, value in answer.items():
            wanted = expected[name]
            if not isinstance(wanted, np.ndarray) or not wanted.size or wanted.dtype.kind in "OUS":
                continue
            is_alike = isinstance(value, np.ndarray) and value.shape == wanted.shape
            ours, theirs = _finite_pair(value, wanted) if is_alike else (None, wanted)
            if wanted.dtype.kind not in "biu":
                seen.noise = max(seen.noise, math.inf if ours is None else _noise(ours, theirs))
            for metric, least in self._metrics(name).items():
                if _applies(metric, wanted.dtype, wanted.shape):
                    loss = math.inf if ours is None else _LOSSES[metric](ours, theirs)
                    seen.losses[name, metric] = loss
                    if metric != "top1" or ours is None:
                        seen.is_gross |= loss > policy.GROSS_LOSS * _loss_at(metric, least)
                    elif wanted.dtype.kind in "biu":
                        seen.is_doubtful |= loss > _MOST_ROWS
                    else:
                        seen.shifts[name] = _shift(ours, theirs)
                        gross = min(policy.GROSS_LOSS * (1 - least), max(_MOST_ROWS, 1 - least))
                        seen.is_gross |= _loses_clear_winners(ours, theirs) > gross
        if self.function is not None:
            is_refused = not self.function(dict(answer), {name: expected[name] for name in answer})
            seen.losses, seen.is_gross = {(name, ""): float(is_refused) for name in answer}, is_refused
        return seen

    def score(self, seen: Sequence[Observation], references: Sequence[Outputs] = ()) -> Score | None:
        """`references` are the right outputs for any such inputs, which show how close the classes run."""
        if self.function is not None:
            accepted = 1 - sum(each.is_gross for each in seen) / len(seen)
            share = min(1.0, math.sqrt(max(each.noise for each in seen))) if accepted == 1 else _FAR
            return Score(
                "accepted", "", accepted, max(0.0, accepted - 3 / len(seen)), 1.0, 1.0, len(seen), share
            )
        return max(self._scores(seen, references), key=lambda each: each.share, default=None)

    def refutation(self, seen: Sequence[Observation]) -> str | None:
        """Why these answers, which may be few, show that the goal is missed. The latest comes last."""
        if seen[-1].is_gross:
            if self.function is not None:
                return "the accuracy function refuses its answer"
            return f"its answer is far from the goal: {self.score(seen[-1:]) or 'it has another form'}"
        scores = self._scores(seen, ()) if len(seen) >= policy.LEAST_SAMPLES and not self.function else []
        missed = [score for score in scores if score.high < score.least]
        return f"on {len(seen)} requests it has {missed[0]}" if missed else None

    def is_implied_by(self, other: AccuracyGoal, outputs: Sequence[str]) -> bool:
        """Whether a plan that meets the other goal meets this one. An output with no metric is exact."""
        pairs = ((self._metrics(name), other._metrics(name)) for name in outputs)
        return all(
            not theirs or (bool(ours) and all(theirs.get(metric, 0) >= ours[metric] for metric in ours))
            for ours, theirs in pairs
        )

    def _scores(self, seen: Sequence[Observation], references: Sequence[Outputs]) -> list[Score]:
        keys = dict.fromkeys(key for each in seen for key in each.losses)
        return [self._score(output, metric, seen, references) for output, metric in keys]

    def _metrics(self, output: str) -> dict[str, float]:
        return self.spec.get("", {}) | self.spec.get(output, {})

    def _score(
        self, output: str, metric: str, seen: Sequence[Observation], references: Sequence[Outputs]
    ) -> Score:
        losses = [min(each.losses[output, metric], _FAR) for each in seen if (output, metric) in each.losses]
        least, (mean, margin) = self._metrics(output)[metric], _interval(losses)
        best, worst = max(0.0, mean - margin), mean + margin
        shifts = [each.shifts[output] for each in seen if output in each.shifts]
        if metric == "top1" and shifts and references:
            worst = max(mean, _likely_changes(shifts, [each[output] for each in references]))
        elif metric == "top1":
            worst = max(worst, 3 / len(losses))  # So often may a thing happen that has never been seen.
        allowed = _loss_at(metric, least)
        share = worst / allowed if allowed else _FAR * (worst > 0 or any(each.noise for each in seen))
        share = min(share if metric == "top1" else math.sqrt(share), _FAR)
        value, low, high = (_value_at(metric, each) for each in (mean, worst, best))
        return Score(metric, output, value, low, high, least, len(losses), share)


_FAR = 1e6
"""Stands for an infinite loss or share, which JSON cannot hold."""


def _applies(metric: str, dtype: np.dtype[Any], shape: Sequence[object] | None) -> bool:
    """Whole numbers are labels, which can only agree or not."""
    if dtype.kind in "biu":
        return metric == "top1"
    return dtype.kind not in "OUS" and (metric == "snr" or shape is None or shape[-1:] not in ((), (1,)))


def _finite_pair(value: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """Both as rows, less any infinity that they share. The first is `None` if they differ in one."""
    if wanted.dtype.kind in "biu":
        return value.reshape(-1, 1), wanted.reshape(-1, 1)
    ours, theirs = (np.atleast_1d(each).astype(np.float64) for each in (value, wanted))
    finite = np.isfinite(theirs)
    if not (
        np.isfinite(ours[finite]).all() and np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
    ):
        return None, wanted
    ours[~finite] = theirs[~finite] = theirs.min(initial=0, where=finite)
    return ours.reshape(-1, ours.shape[-1]), theirs.reshape(-1, ours.shape[-1])


def _noise(ours: np.ndarray, theirs: np.ndarray) -> float:
    error, signal = float(np.square(ours - theirs).sum()), float(np.square(theirs).sum())
    return error / signal if signal else math.inf if error else 0.0


def _cosine_loss(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Half of the squared distance between the directions, which is 0 for equal rows, even of zeros."""
    lengths = [np.linalg.norm(each, axis=1, keepdims=True) for each in (ours, theirs)]
    first, second = (x / np.where(n > 0, n, 1) for x, n in zip((ours, theirs), lengths, strict=True))
    only_one = ((lengths[0] > 0) != (lengths[1] > 0))[:, 0]
    return float(np.where(only_one, 1, np.square(first - second).sum(1) / 2).mean())


def _top1_loss(ours: np.ndarray, theirs: np.ndarray) -> float:
    if theirs.shape[1] == 1:
        return float(np.mean(ours != theirs))
    return float(np.mean(ours.argmax(1) != theirs.argmax(1)))


_LOSSES = {"cosine": _cosine_loss, "top1": _top1_loss, "snr": _noise}


def _loss_at(metric: str, value: float) -> float:
    return 10 ** (-value / 10) if metric == "snr" else 1 - value


def _value_at(metric: str, loss: float) -> float:
    if metric == "snr":
        return min(-10 * math.log10(loss), _MOST_DECIBELS) if loss else _MOST_DECIBELS
    return max(1 - loss, -1.0 if metric == "cosine" else 0.0)


def _gaps(rows: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Between the classes that the reference ranks first and second."""
    second, first = np.take_along_axis(rows, np.argpartition(reference, -2)[:, -2:], 1).T
    return first - second


def _shift(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.abs(_gaps(ours, theirs) - _gaps(theirs, theirs)).mean())


def _loses_clear_winners(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The part of the rows whose top class has changed although it led by a quarter of its height."""
    is_clear = _gaps(theirs, theirs) > (theirs.max(1) - theirs.mean(1)) / 4
    return float(np.mean(is_clear & (ours.argmax(1) != theirs.argmax(1))))


def _likely_changes(shifts: Sequence[float], references: Sequence[np.ndarray]) -> float:
    """An upper estimate of how often the top class changes.

    Counting changes would take hundreds of samples to show one in a hundred. But a class changes where the
    error closes its gap, so the rate is the density of small gaps times the mean error that narrows them.
    """
    rows = (np.nan_to_num(each.astype(np.float32)).reshape(-1, each.shape[-1]) for each in references)
    gaps = np.sort(np.concatenate([_gaps(each, each) for each in rows]))
    count = max(1, len(gaps) // 4)
    # As for an exponential distribution, which gaps between extremes roughly follow.
    density = -math.log(1 - count / (len(gaps) + 1)) / max(float(gaps[count - 1]), 1e-30)
    mean, margin = _interval(shifts)
    return min(1.0, density * (mean + math.hypot(margin, mean * _NORMAL_QUANTILE / math.sqrt(count))) / 2)


def _interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and Student's margin around it."""
    if (freedom := len(values) - 1) == 0:
        return values[0], 0.0
    z = _NORMAL_QUANTILE
    quantile = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return float(np.mean(values)), quantile * float(np.std(values, ddof=1)) / math.sqrt(len(values))


def _figure(metric: str, value: float) -> str:
    if metric == "snr":
        return f"{value:.1f} dB"
    return f"{value:.{min(9, 1 - math.floor(math.log10(1 - value)))}f}" if 0 < value < 1 else f"{value:.2g}"
