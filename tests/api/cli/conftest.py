import json
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest

from tests.graphs import parse, perceptron
from trivium.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        result = Result(main(line.split()), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def models(cli):
    """`net.onnx`, which is worth tuning, and `open.onnx`, with two inputs that share open dimensions."""
    made = {
        "net": perceptron(),
        "open": parse("g (float[batch, n] a, float[batch, n] b) => (float[batch, n] y) { y = Div(a, b) }"),
    }
    for name, model in made.items():
        onnx.save(model, Path(f"{name}.onnx"))
    return made
