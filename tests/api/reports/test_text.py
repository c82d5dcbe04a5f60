import json
import random
import re
from pathlib import Path

import msgspec
import pytest

import trivium
from tests import inspecting
from tests.graphs import normal, parse, perceptron, random_graph
from trivium.reports import phrases, text, trace, wording
from trivium.reports.explanation import Explanation
from trivium.tuner.reasons import Outcome
from trivium.tuner.report import Trial

DEVICES = ["onnxruntime", "madeup"]


def explained(model, **options):
    graph = trivium.compile(model, devices=DEVICES, budget=0, **options)
    return graph, inspecting.explanation(graph)


def chain(size):
    body = " ".join(f"v{i + 1} = {'Tanh' if i % 10 == 9 else 'Neg'}(v{i})" for i in range(size))
    return parse(f"g (float[4] v0) => (float[4] v{size}) {{ {body} }}")


def test_a_refusal_is_the_cause_of_the_cuts_on_both_sides(made_up):
    made_up().refused = {"tanh1_op"}
    graph, explanation = explained(perceptron(), prefer="gpu")
    assert [(cut.operation, cut.cause, cut.nbytes, cut.copied) for cut in explanation.cuts] == 2 * [
        ("tanh1_op", "madeup:0 refuses it: made-up refusal", 128 * 256 * 4, True)
    ]
    rows = {row.name: row for row in explanation.operations}
    assert rows["tanh1_op"].refusals == {"madeup:0": "made-up refusal"} and not rows["tanh1_op"].alternatives
    assert "falls back" in rows["tanh1_op"].reason
    assert rows["tanh0_op"].reason == "prefer='gpu'" and rows["tanh0_op"].alternatives["onnxruntime:cpu"] > 0
    assert all(name in graph.explain() for name in rows)


def test_a_specific_pin_is_the_cause_rather_than_a_general_one(made_up):
    made_up()
    _, explanation = explained(perceptron(), pin={"*": "cpu", "matmul2_op": "gpu"})
    assert {(cut.operation, cut.cause) for cut in explanation.cuts} == {
        ("matmul2_op", "pinned by 'matmul2_op'")
    }


def test_a_cut_that_nothing_forced_gives_both_costs(made_up):
    made_up()
    body = "a = MatMul(x, w) b = MatMul(a, w) c = MatMul(b, v) y = Expand(c, wide)"
    model = parse(
        f"g (float[512, 512] x) => (float[512, 4096] y) {{ {body} }}",
        w=normal(512, 512, scale=0.05),
        v=normal(512, 1),
        wide=[512, 4096],
    )
    (cut,) = explained(model)[1].cuts
    assert cut.cause.startswith("cost: ") and "madeup:0" in cut.cause and "onnxruntime:cpu" in cut.cause


def test_a_device_too_coarse_for_the_tolerance_is_not_shown_as_cheaper(made_up):
    made_up(kind="npu", precisions=("f16",))
    for row in explained(perceptron())[1].operations:
        assert "f16" in row.refusals["madeup:0"] and not row.alternatives


def test_a_stand_in_is_marked_wherever_it_is_named(made_up):
    made_up(emulated=True).refused = {"tanh1_op"}
    graph, explanation = explained(perceptron(), prefer="madeup", emulate=True)
    report = graph.explain()
    assert report.count("madeup:0") == report.count("madeup:0 (emulated)") > 0
    assert explanation.emulated and all(transfer.emulated for transfer in explanation.transfers)
    assert all(row.emulated == (row.device == "madeup:0") for row in explanation.operations)


def test_a_lost_device_is_reported_with_its_cause(made_up):
    provider = made_up()
    graph, _ = explained(perceptron(), prefer="gpu")
    provider.lost = True
    with pytest.warns(RuntimeWarning):
        graph.run({"x": normal(128, 256)})
    explanation = inspecting.explanation(graph)
    assert "made-up device loss" in explanation.avoided["madeup:0"]
    assert all("out of use now" in row.refusals["madeup:0"] for row in explanation.operations)


def test_folded_operations_are_listed_even_when_nothing_is_left():
    graph = trivium.compile(parse("g (float[2] x) => (float[2] y) { y = Neg(w) }", w=normal(2)))
    assert [row.name for row in inspecting.explanation(graph).folded] == ["y_op"]
    assert "y_op" in graph.explain()


def test_a_large_model_is_summarised_but_no_reason_is_cut_short(made_up):
    provider = made_up()
    reason = "a very long reason " * 20 + "ends here"
    provider.support = lambda device, model: {
        op.name: reason for op in model.operations if op.op_type == "Tanh"
    }
    graph, explanation = explained(chain(300), prefer="gpu")
    summary, everything = graph.explain(), graph.explain(operations=True)
    assert len(summary.splitlines()) < 100 and reason in summary and "operations=True" in summary
    assert all(f"{row.name} (" in everything for row in explanation.operations)
    assert everything.count(" -> #") == len(explanation.cuts) == 59


def test_reasons_that_differ_only_in_names_are_summarised_by_one_of_them(made_up):
    made_up().support = lambda device, model: {
        op.name: f"{op.inputs[0]!r} is too odd" for op in model.operations if op.op_type == "Tanh"
    }
    summary = explained(chain(200), prefer="gpu")[0].explain()
    assert "refuses v10_op and 19 more: 'v9' is too odd; the others are alike" in summary
    assert summary.count("too odd") == 2


def test_the_json_form_keeps_the_fields_of_its_version():
    saved = json.loads((Path(__file__).parent / "fixtures" / "explanation-v1.json").read_bytes())
    assert json.loads(msgspec.json.encode(msgspec.convert(saved, Explanation))) == saved


def test_a_name_cannot_drive_the_terminal():
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.node[0].name = "a\x1b[2J\nb\u202e"
    assert r"a\x1b[2J\nb\u202e" in trivium.compile(model).explain()


@pytest.mark.parametrize("seed", range(8))
def test_every_report_accounts_for_the_whole_plan(made_up, seed):
    made_up()
    chance = random.Random(seed)
    model = random_graph(chance, 14)
    graph, _ = explained(model, pin={node.name: chance.choice(["cpu", "gpu"]) for node in model.graph.node})
    plan, program = graph.plan, inspecting.table(graph).latest.active.program
    spans = program.trace([normal(4, 4) for _ in program.model.inputs])
    explanation = inspecting.explanation(graph, spans)
    assert {row.name: row.device for row in explanation.operations} == {
        name: device.id for name, device in plan.placement.items()
    }
    assert [cut.target for cut in explanation.cuts] == list(range(1, len(plan.subgraphs)))
    assert all(cut.operation in plan.placement and cut.source < cut.target for cut in explanation.cuts)
    assert all(row.measured > 0 for row in (*explanation.subgraphs, *explanation.transfers))
    copy = msgspec.json.decode(msgspec.json.encode(explanation), type=Explanation)
    assert text.render(copy) == text.render(explanation)
    events = [each for each in json.loads(trace.render(plan, [spans]))["traceEvents"] if each["ph"] == "X"]
    assert len(events) == 1 + len(plan.subgraphs) + len(plan.transfers)


@pytest.mark.parametrize(
    ("seconds", "written"),
    [(0.9999e-3, "1.00 ms"), (9.999e-3, "10.0 ms"), (0.1234, "123 ms"), (2e-6, "2.00 us")],
)
def test_durations_keep_three_figures(seconds, written):
    assert wording.duration(seconds) == written


def test_an_estimate_that_nothing_calibrated_is_not_shown_as_a_prediction(made_up):
    made_up()
    graph, explanation = explained(perceptron(1), pin={"matmul0_op": "gpu"})
    assert explanation.predicted > 0 and [row.predicted for row in explanation.race] == [None]
    assert "not measured" in graph.explain() and not re.search(r"\d [mu]?s\b", graph.explain())
    tuned = trivium.compile(perceptron(), devices=["onnxruntime:cpu"], budget=1)
    assert re.search(r"time +predicted .*, measured ", tuned.explain())


def test_a_cached_plan_for_any_shapes_shows_the_shapes_that_its_times_are_for(cache_dir):
    model = parse("g (float[n, 512] x) => (y) { a = MatMul(x, w)  y = NonZero(a) }", w=normal(512, 512))
    for rows in (200, 300):
        graph = trivium.compile(model, devices=["onnxruntime:cpu"], budget=0.5, background=False)
        graph.run({"x": normal(rows, 512)})
        assert "any shapes; the times are for x [200, 512]" in graph.explain()
    assert "from the cache" in graph.explain()


def test_a_splits_name_says_what_it_moves_and_where(made_up):
    made_up()
    graph, _ = explained(perceptron(), pin={"*": "onnxruntime", "*2_op": "gpu"})
    (name,) = inspecting.outcomes(graph)
    assert name == "onnxruntime:cpu + madeup:0 for 2 operations from matmul2_op, 3 subgraphs"


def test_every_outcome_has_its_words():
    assert len({phrases.outcome(Trial("a candidate", each)) for each in Outcome}) == len(Outcome)
