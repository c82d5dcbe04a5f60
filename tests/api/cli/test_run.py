import errno
import os
import random
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.graphs import expected, normal, parse
from trivium.cli import main
from trivium.context import Context

QUICK = "--budget 0 --devices onnxruntime"


def test_the_answer_is_onnxruntimes(cli, models):
    x = np.asfortranarray(normal(128, 256))
    np.savez_compressed("named.npz", x=x)
    np.savez("unnamed.npz", x)
    np.save("x.npy", x.astype(">f4"))
    for inputs in ("--inputs named.npz", "--inputs unnamed.npz", "--input x=x.npy", "--input x.npy"):
        result = cli(f"run net.onnx {inputs} --output out.npz {QUICK}")
        with np.load("out.npz") as outputs:
            np.testing.assert_allclose(outputs["y"], expected(models["net"], {"x": x})["y"], atol=1e-5)
        assert "made up" not in result.err and "float32[128, 256]" in result.out
        os.remove("out.npz")


def test_made_up_inputs_are_announced_and_follow_named_dimensions(cli, models):
    result = cli(f"run open.onnx --shape a=3x5 --json -o y.npy {QUICK}")
    assert "made up: a [3, 5], b [3, 5]" in result.err
    assert result.json["made_up_inputs"] and result.json["outputs"]["y"]["shape"] == [3, 5]
    assert np.load("y.npy").shape == (3, 5)


def test_a_made_up_decoder_starts_with_an_empty_cache(cli):
    inputs = "float[batch, n] x, float[batch, past_length] cache, float[batch, total] mask"
    body = "all = Concat <axis = 1> (cache, x) y = Mul(all, mask)"
    onnx.save(parse(f"g ({inputs}) => (float[batch, total] y) {{ {body} }}"), "m.onnx")
    assert "cache [1, 0]" in cli(f"run m.onnx {QUICK}").err


def test_json_has_no_nan(cli, models):
    np.savez("in.npz", a=np.float32([[0, 1]]), b=np.float32([[0, 0]]))
    summary = cli(f"run open.onnx --inputs in.npz --json {QUICK}").json["outputs"]["y"]
    assert (summary["mean"], summary["not_finite"]) == (None, 2)


def test_any_output_name_is_saved(cli):
    names = ["file", "allow_pickle", "/a/b:0", "../up"]
    model = parse(
        "g (float[2] x) => (float[2] a, float[2] b, float[2] c, float[2] d) "
        "{ a = Neg(x) b = Abs(x) c = Exp(x) d = Sin(x) }"
    )
    for node, output, name in zip(model.graph.node, model.graph.output, names, strict=True):
        node.output[0] = output.name = name
    onnx.save(model, "m.onnx")
    cli("run m.onnx -o out")
    with np.load("out") as outputs:
        assert list(outputs) == names and all(outputs[name].shape == (2,) for name in names)


@pytest.mark.parametrize(
    ("type", "given", "saved"),
    [
        ("string[2]", {"x": ["é", "b"]}, {"y": ["é", "b"]}),
        ("seq(float[1])", {"x/0": np.float32([1]), "x/1": np.float32([2])}, {"y/0": [1], "y/1": [2]}),
        ("bfloat16[2]", {"x": np.float32([1.5, -2])}, {"y": [1.5, -2]}),
        ("bfloat16[2]", {"x": np.array([1.5, -2], ml_dtypes.bfloat16)}, {"y": [1.5, -2]}),
    ],
)
def test_values_that_numpy_files_lack_need_no_pickle(cli, type, given, saved):
    onnx.save(parse(f"g ({type} x) => ({type} y) {{ y = Identity(x) }}"), "m.onnx")
    np.savez("in.npz", **given)
    cli("run m.onnx --inputs in.npz -o out.npz --budget 0")
    with np.load("out.npz") as outputs:
        assert {name: array.tolist() for name, array in outputs.items()} == saved


def test_an_initialiser_that_is_also_an_input_can_be_given(cli):
    onnx.save(
        parse("g (float[1] x, float[1] w) => (float[1] y) { y = Add(x, w) }", w=np.float32([1])), "m.onnx"
    )
    np.savez("in.npz", x=np.float32([1]), w=np.float32([10]))
    assert cli("run m.onnx --inputs in.npz --json").json["outputs"]["y"]["max"] == 11


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("absent.onnx", "absent.onnx"),
        ("net.onnx --inputs absent.npz", "cannot read 'absent.npz'"),
        ("net.onnx --inputs net.onnx", "not an .npz or .npy file"),
        ("net.onnx --inputs pickled.npz", "pickled"),
        ("net.onnx --inputs small.npz", "expects (128, 256)"),
        ("net.onnx --input x=small.npz", "Use --inputs"),
        ("net.onnx --input z=x.npy", "'z', which is not an input"),
        ("open.onnx --input x.npy", "names no input"),
        ("open.onnx --input a=x.npy", "input 'b' is missing"),
        ("open.onnx --input a=x.npy --shape b=1x1", "Drop it"),
        ("open.onnx --shape a=big", "as in 1x128"),
        ("open.onnx --shape a=4", "expects float32[batch, n]"),
        ("open.onnx --shape a=999999999x999999999", "too large"),
        ("open.onnx --shape a=2x3 --shape b=2x4", "made-up inputs will not do"),
        ("net.onnx --pin MatMul", "PATTERN=DEVICE"),
        ("net.onnx --pin Matmul=cpu", "Did you mean 'MatMul'"),
        ("net.onnx --devices tpu", "'tpu'"),
        ("net.onnx --power-preference eco", "'low-power'"),
        ("net.onnx --budget -1", "budget"),
        ("net.onnx --tolerance nan", "tolerance"),
        ("net.onnx --threads 0", "threads"),
        ("net.onnx --plan small.npz", "small.npz"),
        ("net.onnx --profile absent.json", "absent.json"),
    ],
)
def test_a_mistake_gets_one_message(cli, models, arguments, words):
    np.savez("pickled.npz", x=np.array([Trap()]))
    np.savez("small.npz", x=normal(2, 2))
    np.save("x.npy", normal(2, 2))
    result = cli(f"run --json {QUICK} {arguments}", status=1)
    assert words in result.err and result.err.count("trivium: error:") == 1
    assert not result.out and not Path("unpickled").exists()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_damaged_input_file_is_never_a_traceback(cli, save):
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "m.onnx")
    with open("whole", "wb") as file:
        save(file, normal(2))
    whole, chance, statuses = Path("whole").read_bytes(), random.Random(0), set()
    for _ in range(40):
        data = bytearray(whole[: chance.choice([len(whole), len(whole), chance.randrange(1, len(whole))])])
        data[chance.randrange(len(data))] = chance.randrange(256)
        Path("in").write_bytes(data)
        statuses.add(main(["run", "m.onnx", "--inputs", "in"]))
    assert statuses - {0} == {1}


@pytest.mark.parametrize("command", ["run -o", "explain --html", "bench --trace", "tune -o", "profile -o"])
@pytest.mark.parametrize("path", ["absent/out", ".", "net.onnx", "net.onnx/out"])
def test_an_unwritable_path_is_noticed_before_the_model_is_read(cli, command, path):
    Path("net.onnx").write_text("not a model")
    assert f"cannot write '{Path(path)}'" in cli(f"{command} {path} net.onnx", status=1).err


def test_a_full_disk_keeps_the_old_output(cli, models, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("out.npz").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    assert "No space left" in cli(f"run open.onnx -o out.npz {QUICK}", status=1).err
    assert Path("out.npz").read_text() == "old" and len(os.listdir()) == len(models) + 1


def test_ctrl_c_is_one_line(cli, models, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(Context, "compile", interrupt)
    assert cli("run net.onnx -o out.npz", status=130).err.endswith("trivium: interrupted.\n")
    assert not Path("out.npz").exists()


def test_a_closed_pipe_is_one_line():
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run(
        [sys.executable, "-m", "trivium", "cache"], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1


def test_a_tiny_run_loads_nothing_that_it_does_not_need(cli, models):
    script = "import sys, trivium.cli; trivium.cli.main(['run', 'open.onnx']); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Ran on onnxruntime:cpu" in result.stdout
    assert not {"rich", "ray", "openvino", "wgpu", "trivium.cli.demo"} & set(result.stdout.split())
