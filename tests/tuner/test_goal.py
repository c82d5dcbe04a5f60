"""The metrics of an accuracy goal, and their margins."""

import numpy as np
import pytest

from trivium.tuner.goal import AccuracyGoal


def score(goal, answers, references):
    goal, references = AccuracyGoal.parse(goal), [{"y": each} for each in references]
    return goal.score(
        [goal.observe({"y": a}, r) for a, r in zip(answers, references, strict=True)], references
    )


def test_each_metric_has_its_usual_value():
    right, ours = np.array([[3.0, 4.0], [1.0, 0.0]]), np.array([[4.0, 3.0], [2.0, 0.0]])
    assert score({"cosine": 0.5}, [ours], [right]).value == pytest.approx((24 / 25 + 1) / 2)
    assert score({"top1": 0.5}, [ours], [right]).value == 0.5
    assert score({"snr": 5}, [ours], [right]).value == pytest.approx(10 * np.log10(26 / 3))


@pytest.mark.parametrize("metric", ["cosine", "top1", "snr"])
@pytest.mark.parametrize("wrong", [[np.nan, 1.0], [np.inf, 1.0], [2.0, 1.0, 0.0]])
def test_a_nan_an_infinity_or_another_shape_never_meets_a_goal(metric, wrong):
    right = np.array([2.0, 1.0])
    assert not score({metric: 0.5}, [right] * 99 + [np.array(wrong)], [right] * 100).is_met


def test_fewer_samples_need_a_wider_margin():
    random = np.random.default_rng(0)
    right = random.standard_normal((200, 16))
    ours = right + 0.135 * random.standard_normal(right.shape)
    many, few = (score({"cosine": 0.99}, ours[:count], right[:count]) for count in (200, 4))
    assert many.is_met and not few.is_met and few.low < many.low < many.value < many.high < few.high


@pytest.mark.parametrize("noise", [0.002, 0.01, 0.05])
def test_the_estimate_of_changed_classes_bounds_their_true_rate(noise):
    random = np.random.default_rng(0)
    right = random.standard_normal((40 * 64, 100))
    ours = right + noise * random.standard_normal(right.shape)
    many = random.standard_normal((100_000, 100), np.float32)
    true = np.mean(
        (many + noise * random.standard_normal(many.shape, np.float32)).argmax(1) != many.argmax(1)
    )
    bounds = [
        1 - score({"top1": 0.99}, ours[at : at + 64], right[at : at + 64]).low for at in range(0, 2560, 64)
    ]
    assert np.mean(np.array(bounds) >= true) >= 0.85 and np.median(bounds) < 2.5 * true


def test_one_changed_class_refutes_a_plan_only_if_the_class_was_a_clear_winner():
    goal = AccuracyGoal.parse({"top1": 0.99})
    close, clear = np.array([5.0, 4.9, 0, 0, 0]), np.array([5.0, 1.0, 0, 0, 0])
    answer = {"y": np.array([4.8, 4.9, 0, 0, 0])}
    assert goal.refutation([goal.observe(answer, {"y": close})]) is None
    assert "far from the goal" in goal.refutation([goal.observe(answer, {"y": clear})])
    assert "on 8 requests" in goal.refutation([goal.observe(answer, {"y": close})] * 8)
