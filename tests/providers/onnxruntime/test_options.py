"""onnxruntime computes the model as written unless its inexact rewrites are asked for."""

import threading

import numpy as np
import pytest

from tests.providers.running import REFERENCE, error, normal, parse, prepare
from trivium.graph.errors import UnsupportedError
from trivium.providers.interface import Device, Settings
from trivium.providers.onnxruntime.exactness import misfiring_rewrites
from trivium.providers.onnxruntime.options import AS_WRITTEN, INEXACT
from trivium.providers.onnxruntime.turns import turn_for


def two_roundings():
    text = """(float[64] x) => (y) { a = QuantizeLinear(x, coarse, zero) b = DequantizeLinear(a, coarse, zero)
        c = QuantizeLinear(b, fine, zero) y = DequantizeLinear(c, fine, zero) }"""
    model = parse(text, coarse=np.float32(0.25), fine=np.float32(1 / 32), zero=np.uint8(128))
    return model, [normal(64)], np.rint(normal(64) * 4) / 4


def quantised_weights():
    codes, scale = (normal(64, 16) * 30).astype(np.int8), np.full(16, 0.02, np.float32)
    text = "(float[3, 64] x) => (y) { w = DequantizeLinear<axis = 1>(codes, scale) y = MatMul(x, w) }"
    return (
        parse(text, codes=codes, scale=scale),
        [normal(3, 64)],
        normal(3, 64).astype(float) @ (codes * scale),
    )


def rows_with_a_large_mean():
    text = "(float[1, 2, 512] x, float[1, 2, 512] r) => (y) { s = Add(x, r) y = LayerNormalization(s, w, w) }"
    x, r = normal(1, 2, 512) + 10_000, normal(1, 2, 512, seed=1)
    total = (x + r).astype(float)
    expected = (total - total.mean(-1, keepdims=True)) / total.std(-1, keepdims=True) + 1
    return parse(text, w=np.ones(512, np.float32)), [x, r], expected


@pytest.mark.parametrize("case", [two_roundings, quantised_weights])
def test_only_the_inexact_option_changes_answers(case):
    model, inputs, expected = case()
    errors = [
        error(prepare(REFERENCE, model, settings)(*inputs)[0], expected)
        for settings in (AS_WRITTEN, Settings(), Settings(options=(INEXACT,)))
    ]
    assert max(errors[:2]) < 2e-4 < errors[2]


@pytest.mark.parametrize(
    "option",
    [("disabled", "GeluFusionL1,DoubleQDQPairsRemover"), ("config:session.disable_double_qdq_remover", "1")],
)
def test_a_callers_switches_hold_beside_the_inexact_option(option):
    model, inputs, expected = two_roundings()
    assert error(prepare(REFERENCE, model, Settings(options=(INEXACT, option)))(*inputs)[0], expected) == 0


def test_a_residual_is_fused_with_its_normalisation_only_where_its_size_is_bounded():
    model, inputs, expected = rows_with_a_large_mean()
    assert error(prepare(REFERENCE, model)(*inputs)[0], expected) < 2e-4
    text = """(int64[1, n] i) => (y) { e = Gather(table, i) m = MatMul(e, table) s = Add(e, m)
        y = LayerNormalization(s, w, w) }"""
    assert misfiring_rewrites(parse(text, table=normal(8, 8), w=normal(8))) == []


def test_an_unknown_option_is_refused():
    with pytest.raises(UnsupportedError, match="inexact"):
        prepare(REFERENCE, two_roundings()[0], Settings(options=(("inexact", "maybe"),)))


@pytest.mark.parametrize("settings", [AS_WRITTEN, Settings()])
def test_dimensions_of_one_name_may_differ(settings):
    model = parse("""(float[n, 4] a, float[n, 4] b) => (y) { p = Abs(a) q = Neg(p) r = Concat<axis = 1>(q, q)
        s = Abs(b) t = Neg(s) u = Concat<axis = 1>(t, t) y = Concat<axis = 0>(r, u) }""")
    a, b = normal(5, 4), normal(2, 4)
    (y,) = prepare(REFERENCE, model, settings)(a, b)
    np.testing.assert_array_equal(y, np.tile(-abs(np.concatenate([a, b])), 2))


def accelerator(name):
    return Device(
        "x", "gpu", "onnxruntime", capabilities=(("execution_provider", f"{name}ExecutionProvider"),)
    )


def test_sessions_share_a_turn_unless_their_provider_promises_independence():
    assert turn_for(accelerator("WebGpu")) is turn_for(accelerator("WebGpu"))
    assert turn_for(accelerator("CUDA")) is not turn_for(accelerator("CUDA"))


def test_a_session_dropped_during_anothers_turn_is_freed_when_that_ends():
    freed = []

    class Session:
        def __del__(self):
            freed.append(threading.current_thread())

    turn = turn_for(accelerator("WebGpu"))
    with turn:
        dropping = threading.Thread(target=turn.discard, args=([Session()],))
        dropping.start()
        dropping.join()
        assert not freed
    assert freed == [threading.current_thread()]
