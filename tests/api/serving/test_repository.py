"""Several models fit their memory together."""

import pytest

import trivium
from tests.graphs import expected, normal, perceptron
from trivium.graph.onnx.load import load
from trivium.serving import repository
from trivium.tuner.verify.accuracy import error

LAYER = 256 * 256 * 4
MODELS = {"small": perceptron(2, rows=1), "large": perceptron(6, rows=1)}


def loaded():
    return {name: load(model) for name, model in MODELS.items()}


@pytest.mark.parametrize(
    ("memory", "limit", "room"), [(10, None, 10), (5, None, 5), (10, 0.5, 5), (10, 5 * LAYER, 5)]
)
def test_the_models_together_stay_within_a_device(made_up, monkeypatch, memory, limit, room):
    monkeypatch.setenv("TRIVIUM_DISABLE", "isolation")
    made_up("card", memory=memory * LAYER)
    shared = trivium.create_context(devices=["card", "onnxruntime:cpu"], prefer="card", memory_limit=limit)
    on_card, feed = 0, {"x": normal(1, 256)}
    for name, context in repository.divide_memory(shared, loaded()).items():
        graph = context.compile(MODELS[name], budget=0)
        assert error(graph.run(feed)["y"], expected(MODELS[name], feed)["y"]) <= 1e-4
        on_card += sum(kind == "gpu" for op, kind in graph.device_for_operations.items() if "matmul" in op)
    assert on_card == 8 if room > 8 else 0 < on_card <= room


def test_models_that_do_not_fit_the_machine_together_are_refused(monkeypatch):
    monkeypatch.setattr(repository, "memory_capacity", lambda: 7 * LAYER)
    with pytest.raises(trivium.UnsupportedError, match="Serve fewer here"):
        repository.divide_memory(trivium.create_context(), loaded())
