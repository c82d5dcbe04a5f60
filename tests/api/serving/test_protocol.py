"""`trivium serve` as a process, spoken to by tritonclient and by plain HTTP."""

import contextlib
import gzip
import http.client
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import trivium
from tests.api.serving.test_overload import until
from tests.graphs import expected, normal, parse
from trivium.cli import main
from trivium.graph.onnx.load import load
from trivium.serving import messages
from trivium.serving.served import describe

MODEL = parse(
    """g (int64[B, L] ids, float[B, 4] x, string[B] words)
        => (float[B, L, 4] y, bool[B, 4] sign, string[B] echo) {
        e = Gather(table, ids) u = Unsqueeze(x, one) y = Add(e, u)
        sign = Less(x, zero) echo = Identity(words)
    }""",
    table=normal(10, 4),
    one=np.array([1]),
    zero=np.float32(0),
)
INFER = "/v2/models/tiny/infer"
LIMIT = 100_000


@contextlib.contextmanager
def served(folder, *flags):
    onnx.save(MODEL, folder / "tiny.onnx")
    command = [sys.executable, "-m", "trivium", "serve", str(folder), "--port", "0", "--json", *flags]
    command += ["--budget", "0", "--max-request-bytes", str(LIMIT)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            while (line := process.stdout.readline()) not in ("}\n", ""):
                lines.append(line)
            assert line, process.stderr.read()
            yield process, json.loads("".join(lines) + line)["url"].removeprefix("http://")
        finally:
            process.kill()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with served(tmp_path_factory.mktemp("served")) as (_, address):
        yield address


def request(seed=0, length=3):
    ids = np.random.default_rng(seed).integers(10, size=(2, length))
    return {"ids": ids, "x": normal(2, 4, seed=seed), "words": np.array(["", f"naïve {seed}"], object)}


def tensors(feed, binary=True):
    return [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in feed.items()
    ]


def send(address, body=None, path=INFER, method="POST", headers=None):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read(), parse_constant=pytest.fail)


def body(seed=0, length=3, extra=None, **changes):
    """A request in JSON, with these fields of input `x` changed."""
    inputs = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": messages.DATATYPES[array.dtype],
            "data": array.tolist(),
        }
        for name, array in request(seed, length).items()
    ]
    inputs[1] |= changes
    return json.dumps({"inputs": inputs, **(extra or {})}).encode()


def test_health_and_metadata(address):
    assert address.startswith("127.0.0.1:")
    with triton.InferenceServerClient(address) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("tiny") and client.is_model_ready("tiny", "1")
        assert not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata("tiny")
    assert metadata["inputs"][1] == {"name": "x", "datatype": "FP32", "shape": [-1, 4]}
    assert [each["datatype"] for each in metadata["outputs"]] == ["FP32", "BOOL", "BYTES"]


@pytest.mark.parametrize(
    ("binary", "compression"), [(True, None), (False, None), (True, "gzip"), (False, "deflate")]
)
def test_tritonclient_gets_the_right_answers(address, binary, compression):
    feed = request()
    wanted = expected(MODEL, feed)
    outputs = None if binary else [triton.InferRequestedOutput(name, name == "sign") for name in wanted]
    with triton.InferenceServerClient(address) as client:
        result = client.infer(
            "tiny",
            tensors(feed, binary),
            outputs=outputs,
            request_id="7",
            request_compression_algorithm=compression,
        )
    assert result.get_response()["id"] == "7"
    assert np.array_equal(result.as_numpy("y"), wanted["y"])
    assert np.array_equal(result.as_numpy("sign"), wanted["sign"])
    assert [word.decode() if binary else word for word in result.as_numpy("echo")] == list(feed["words"])


def test_numbers_that_json_lacks_are_strings_that_tritonclient_reads(address):
    values = ["NaN", "Infinity", "-Infinity", float("nan"), *[0] * 4]
    _, document = send(address, body(data=values, extra={"id": "\ud800"}))
    assert document["outputs"][0]["data"][:4] == ["NaN", "Infinity", "-Infinity", "NaN"]
    assert document["id"] == "\ud800"
    feed = request() | {"x": np.array(values, np.float32).reshape(2, 4)}
    with triton.InferenceServerClient(address) as client:
        result = client.infer("tiny", tensors(feed, False), outputs=[triton.InferRequestedOutput("y", False)])
    assert np.array_equal(result.as_numpy("y"), expected(MODEL, feed)["y"], equal_nan=True)


def test_tritonclient_is_told_what_is_wrong(address):
    with triton.InferenceServerClient(address) as client:
        with pytest.raises(InferenceServerException, match=r"\[413\].*limit of 100,000 bytes"):
            client.infer("tiny", tensors(request(length=500_000)))
        with pytest.raises(InferenceServerException, match=r"\[400\].*Gather"):
            client.infer("tiny", tensors(request() | {"ids": np.full((2, 3), 99)}))
        assert client.infer("tiny", tensors(request())).as_numpy("y").shape == (2, 3, 4)


def test_many_clients_each_get_their_own_answer(address):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda seed: send(address, body(seed, 2 + seed % 2)), range(64)))
    for seed, (status, document) in enumerate(answers):
        assert status == 200
        assert (
            document["outputs"][0]["data"]
            == expected(MODEL, request(seed, 2 + seed % 2))["y"].ravel().tolist()
        )


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ({"body": b"{"}, 400, "not JSON"),
        ({"body": b"[" * 50_000}, 400, "not JSON"),
        ({"body": b"{}"}, 400, "missing required field `inputs`"),
        ({"body": b'{"inputs": []}'}, 400, "input 'ids' is missing"),
        ({"body": body(name="ids")}, 400, "'ids' is given twice"),
        ({"body": body(name="z")}, 400, "'z' is not an input"),
        ({"body": body(datatype="FP64")}, 400, "has datatype FP64; the model expects FP32"),
        ({"body": body(datatype="float")}, 400, "has datatype 'float'"),
        ({"body": body(shape=[4, 2])}, 400, "has shape (4, 2)"),
        ({"body": body(shape=[-2, 4])}, 400, "inputs[1].shape[0]"),
        ({"body": body(shape=[2**40, 4])}, 400, "has 8 elements"),
        ({"body": body(shape=[0, 2**70], data=[])}, 400, "cannot have shape"),
        ({"body": body(data=["1"] * 8)}, 400, "not a value of FP32"),
        ({"body": body(data=[1e99] * 8)}, 400, "does not fit FP32"),
        ({"body": body(data=None)}, 400, "needs either 'data'"),
        ({"body": body(data=None, parameters={"binary_data_size": 32})}, 400, "only 0 bytes are left"),
        ({"body": body(extra={"outputs": [{"name": "z"}]})}, 400, "'z' is not an output"),
        ({"body": body() + b"!", "headers": {messages.HEADER_LENGTH: len(body())}}, 400, "1 bytes follow"),
        ({"body": body(), "headers": {messages.HEADER_LENGTH: "-1"}}, 400, "expected a number of bytes"),
        ({"body": body(), "headers": {"Content-Encoding": "gzip"}}, 400, "not valid gzip"),
        ({"body": body(), "headers": {"Content-Encoding": "br"}}, 415, "'br'"),
        ({"body": gzip.compress(b" " * 2 * LIMIT), "headers": {"Content-Encoding": "gzip"}}, 413, "limit"),
        ({"body": [b" " * LIMIT] * 2}, 413, "limit"),
        ({"path": "/v2/models/other/infer"}, 404, "This server has 'tiny'"),
        ({"path": "/v2/models/tiny/versions/2/infer"}, 404, "no version '2'"),
        ({"path": "/"}, 404, "no route"),
        ({"method": "GET"}, 405, "takes POST"),
    ],
)
def test_a_bad_request_is_told_its_cause(address, arguments, status, cause):
    answered, document = send(address, **arguments)
    assert answered == status and cause in document["error"], document


@pytest.mark.skipif(sys.platform == "win32", reason="there, a signal to a process just ends it")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_server_cleanly(tmp_path, number):
    with served(tmp_path) as (process, address):
        assert send(address, body())[0] == 200
        process.send_signal(number)
        assert process.wait(120) == 0
        assert "Traceback" not in process.stderr.read()


@pytest.mark.skipif(sys.platform == "win32", reason="there, a signal to a process just ends it")
def test_requests_that_outlast_the_drain_are_told_and_the_exit_status_shows_it(tmp_path):
    endless = parse(
        """g (int64 trips) => (float y) {
            y = Loop(trips, "", zero) <body = step (int64 i, bool on, float a) => (bool next, float b) {
                next = Identity(on) b = Cos(a)
            }>
        }""",
        zero=np.float32(0),
    )
    onnx.save(endless, tmp_path / "endless.onnx")
    asked = json.dumps({"inputs": [{"name": "trips", "shape": [], "datatype": "INT64", "data": [2**60]}]})
    with served(tmp_path, "--drain", "0.1") as (process, address), ThreadPoolExecutor(1) as pool:
        answer = pool.submit(send, address, asked, "/v2/models/endless/infer")
        until(lambda: metrics(address)["trivium_queue_requests", "endless"] == 1)
        process.terminate()
        assert answer.result() == (
            503,
            {"error": "the server stopped before it could answer. Send it again."},
        )
        assert process.wait(120) == 1
        errors = process.stderr.read()
    assert "before 1 request could be answered" in errors and "Traceback" not in errors


def metrics(address):
    """Each sample by its name and the values of its labels, the model's first."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {
        (each.name, each.labels.pop("model", None), *filter(None, each.labels.values())): each.value
        for family in families
        for each in family.samples
    }


def test_several_models_are_served_counted_and_logged(tmp_path):
    odd = 'x"} 1\n<b>'
    other = parse("g (float[B] x) => (float[B] y) { y = Neg(x) }")
    other.graph.input[0].name = other.graph.node[0].input[0] = odd
    (tmp_path / 'my "net"').mkdir()
    onnx.save(other, tmp_path / 'my "net"' / "model.onnx")
    (tmp_path / "._tiny.onnx").write_bytes(b"not a model")
    asked = json.dumps({"inputs": [{"name": odd, "shape": [1], "datatype": "FP32", "data": [2]}]})
    with served(tmp_path, "--access-log", str(tmp_path / "log")) as (process, address):
        assert send(address, asked, "/v2/models/my_net_/infer/")[1]["outputs"][0]["data"] == [-2]
        assert [send(address, each)[0] for each in (body(), body(), asked)] == [200, 200, 400]
        assert send(address, path="/v2/models/a%0A%22b", method="GET")[0] == 404
        with triton.InferenceServerClient(address) as client:
            assert [each["name"] for each in client.get_model_repository_index()] == ["my_net_", "tiny"]
            assert len(client.get_inference_statistics()["model_stats"]) == 2
            (statistics,) = client.get_inference_statistics("tiny")["model_stats"]
        counts = metrics(address)
        process.terminate()
        process.wait(120)
    assert (statistics["inference_count"], statistics["execution_count"]) == (2, 2)
    assert statistics["inference_stats"]["fail"]["count"] == 1
    assert [counts["trivium_requests_total", "tiny", status] for status in ("200", "400")] == [2, 1]
    assert counts["trivium_request_seconds_count", "my_net_"] == counts["trivium_ready", "tiny"] == 1
    assert counts["trivium_batch_requests_bucket", "tiny", "1.0"] == 2
    assert counts["trivium_device_seconds_total", "tiny", "onnxruntime:cpu", "false"] > 0
    assert counts["trivium_failovers_total", "tiny"] == counts["trivium_queue_bytes", "tiny"] == 0
    log = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [(each["path"], each["status"]) for each in log[3:5]] == [(INFER, 400), ('/v2/models/a\n"b', 404)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a/m.onnx", "b/m.onnx"], "would both be served as 'm'"),
        (["a.onnx", "b.onnx", "--name", "a"], "2 models and 1 name"),
        (["a.onnx", "b.onnx", "--shape", "x=1"], "describe one model"),
        (["."], "has no model"),
        (["a.onnx", "--timeout", "0"], "--timeout is 0"),
        (["a.onnx", "--max-queue", "0"], "--max-queue is 0"),
    ],
)
def test_a_mistake_in_the_command_is_named(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["serve", *arguments]) == 1
    assert cause in capsys.readouterr().err


def test_a_port_in_use_is_reported(tmp_path, capsys):
    onnx.save(MODEL, tmp_path / "tiny.onnx")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(tmp_path / "tiny.onnx"), "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_gpus_without_workers_is_refused(capsys):
    assert main(["serve", "tiny.onnx", "--gpus", "1"]) == 1
    assert "--replicas" in capsys.readouterr().err


def test_a_model_that_the_protocol_cannot_carry_is_refused():
    model = load(parse("g (seq(float[2]) s) => (int64 n) { n = SequenceLength(s) }"))
    with pytest.raises(trivium.UnsupportedError, match="'s' is a sequence"):
        describe("model", model)


@settings(max_examples=80)
@given(st.sampled_from(sorted(messages.DTYPES)), st.lists(st.integers(0, 3), max_size=3), st.booleans())
def test_every_datatype_survives_a_round_trip(datatype, shape, binary):
    dtype, values = messages.DTYPES[datatype], np.random.default_rng(0).integers(100, size=shape)
    array = np.asarray(values.astype(str) if datatype == "BYTES" else values).astype(dtype)
    if array.size and dtype.kind in "iuf":
        array.flat[0] = np.nan if dtype.kind == "f" else np.iinfo(dtype).max
    content, length = messages.encode("m", messages.Inference(None, {}, {"t": binary}), {"t": array})
    content = content.replace(b'"outputs":', b'"inputs": ', 1)
    received = messages.decode(content, length and str(length), []).inputs["t"]
    assert (received.dtype, received.shape) == (dtype, array.shape)
    assert repr(received.tolist()) == repr(array.tolist())
