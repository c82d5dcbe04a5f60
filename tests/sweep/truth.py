"""The right answer, in float64, and how far rounding may move each of its elements.

Each operation is computed in float64 and rounded to the type that the model gives its result. The model is
then run again with every inexact step disturbed by a few roundings. How far an element moves is what no
engine can be blamed for: cancellation, or a tie ahead of a Floor. Steps that are exact stay exact.
"""

from dataclasses import dataclass

import numpy as np

from tests.providers.running import REFERENCE, find
from trivium.graph.errors import UnsupportedError
from trivium.graph.operators import is_random
from trivium.graph.passes import rewrite
from trivium.graph.passes.sensitivity import constant_size, decisive, is_step
from trivium.providers.interface import Effort
from trivium.providers.numpy.evaluator import prepare
from trivium.providers.numpy.faults import known_fault
from trivium.providers.onnxruntime.options import AS_WRITTEN
from trivium.providers.probing import isolate


def names(text):
    return frozenset(text.split())


# The result is one of the inputs, a constant or a decision, with no rounding.
EXACT = names("""
    Abs And ArgMax ArgMin BitCast Cast CastLike Ceil CenterCropPad Clip Compress Concat ConstantOfShape
    DepthToSpace Dropout Equal Expand EyeLike Flatten Floor Gather GatherElements GatherND GlobalMaxPool
    Greater GreaterOrEqual Hardmax Identity IsInf IsNaN Less LessOrEqual Max MaxPool MaxUnpool Min Mod Neg
    NonMaxSuppression NonZero Not OneHot Or Pad ReduceMax ReduceMin Relu Reshape ReverseSequence Round Shape
    Sign Size Slice SpaceToDepth Split Squeeze TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unique
    Unsqueeze Where Xor
""")
# One rounding of the true result, and none where that is representable.
ROUNDED_ONCE = names("Add Sub Mul Div Sqrt Reciprocal Shrink")
# ONNX defines these by arithmetic in the model's own type.
IN_OWN_TYPE = names("""
    BitCast Cast CastLike Clip DequantizeLinear DynamicQuantizeLinear NonMaxSuppression QLinearConv
    QLinearMatMul QuantizeLinear Range
""")
# Accurate to a few roundings of 1, or of their argument, and not of a result that is nearly zero.
LEVEL_OFF = names("""
    Celu Elu Erf HardSigmoid Selu Sigmoid Softplus Tanh LogSoftmax Softmax SoftmaxCrossEntropyLoss
    CausalConvWithState
""")
GATED = names("BiasGelu FastGelu GeGLU Gelu HardSwish Mish QuickGelu SwiGLU Swish")
# Except where the small result is what the model is after.
TAILS = names("Sigmoid Softplus Softmax Tanh Erf Elu Celu Selu")
# Weights that come from rounded positions or angles make each result accurate to a rounding of the largest.
BLENDS = names(
    "BlackmanWindow DeformConv DFT GridSample HammingWindow HannWindow Range Resize RoiAlign STFT Upsample"
)
# Engines round their sums in another order, which moves a result by one step.
REQUANTISED = names("QLinearAdd QLinearConv QLinearGlobalAveragePool QLinearMatMul QLinearMul")
SETTINGS = {"Resize": (1, 2), "Upsample": (1,), "Pow": (1,)}

_DEFAULT_MODES = {"Resize": "nearest", "Upsample": "nearest"}
_ROUNDINGS = 4
_PAIRS, _PAIRS_AT_A_STEP = 3, 16
_SPREADS = 8


class NoTruth(Exception):
    """The case is invalid, or its answer is not defined."""


@dataclass
class Answer:
    value: np.ndarray
    play: np.ndarray
    """How far each element may be out for rounding alone. Infinite where it is not defined."""


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype in (np.float16, np.float32, np.float64)


class Truth:
    def __init__(self, model, precision=np.float32, *, exact_ties=False):
        """`precision` is what the device computes float32 in.

        Where a Resize's position is within a rounding of a tie, engines must take the neighbour that
        onnxruntime takes. With `exact_ties`, float64 decides.
        """
        forms = {
            operation.name: form
            for operation in model.operations
            if operation.op_type not in GATED | LEVEL_OFF
            for form in rewrite.equivalent_forms(model, operation)[:1]
            if _is_judged_by_parts(operation, form)
        }
        self.model, self._precision = rewrite.apply(model, forms), precision
        self._steps = [(each, _step(self.model, each, exact_ties)) for each in self.model.operations]
        # An engine may move a small offset across the next step, unless something is decided by it.
        self._movable = {
            operation.writes[0]
            for operation in self.model.operations
            if 0 < constant_size(self.model, operation) < 64 and operation.writes[0] in self.model.readers
        } - decisive(self.model)

    def answers(self, feeds):
        """One for each output."""
        with np.errstate(all="ignore"):
            values = self._run(feeds, None, 0)
            self._check_defined(values)
            exact = [values[name] for name in self.model.outputs]
            plays = [np.zeros(value.shape) for value in exact]
            steps = [name for x in self.model.operations if is_step(self.model, x) for name in x.writes]
            has_jumped = False
            # Large moves can cancel in each of a few runs. More runs tell them apart, and get no margin.
            for seed in range(_PAIRS_AT_A_STEP):
                if seed >= _PAIRS and not (has_jumped or any(map(_is_mostly_rounding, exact, plays))):
                    break
                margin = _SPREADS if seed < _PAIRS else 1
                for sign in (1, -1):
                    moved = self._run(feeds, np.random.default_rng(seed), sign)
                    has_jumped |= any(not np.array_equal(moved[name], values[name]) for name in steps)
                    for at, name in enumerate(self.model.outputs):
                        plays[at] = np.maximum(plays[at], margin * _distance(moved[name], exact[at]))
        return [Answer(value, play) for value, play in zip(exact, plays, strict=True)]

    def _check_defined(self, values):
        for value in values.values():
            if not isinstance(value, np.ndarray) or value.dtype == object:
                raise NoTruth("only tensors of numbers are judged")
            if is_float(value) and len(self._steps) > 1 and np.isnan(value).any():
                raise NoTruth("ONNX does not say what becomes of a NaN")
            if is_float(value) and self._precision == np.float16 and (np.abs(value) > 6e4).any():
                raise NoTruth("a value is beyond float16")
        for operation in self.model.operations:
            if operation.op_type == "Clip" and any(values[x].ndim for x in operation.inputs[1:] if x):
                raise NoTruth("a bound must be a scalar")
            self._check_operands(operation.op_type, [values.get(name) for name in operation.inputs])
            if is_random(operation, self.model):
                raise NoTruth("it draws random numbers")
            floats = [values[name] for name in operation.reads if is_float(values[name])]
            for name in operation.writes:
                is_read = name in self.model.readers and is_float(values[name])
                if is_read and np.isinf(values[name]).any() and all(np.isfinite(x).all() for x in floats):
                    raise NoTruth("a fused kernel need not overflow where its parts do")
            source, result = (values[x[0]] if x else None for x in (operation.reads, operation.writes))
            if operation.op_type in ("Cast", "CastLike") and is_float(source) and result.dtype.kind in "iu":
                limits = np.iinfo(result.dtype)
                if not ((source >= limits.min) & (source.astype(float) < limits.max)).all():
                    raise NoTruth("a cast out of range is not defined")

    def _check_operands(self, op_type, inputs):
        if op_type in ("LogSoftmax", "Softmax", "SoftmaxCrossEntropyLoss") and (inputs[0] == np.inf).any():
            raise NoTruth("it subtracts infinity from infinity")
        if op_type == "Pow" and is_float(exponent := inputs[1]):
            becomes_whole = (exponent % 1 != 0) & (exponent.astype(self._precision) % 1 == 0)
            if (becomes_whole & (inputs[0] < 0)).any():
                raise NoTruth("on this device the exponent is a whole number")
        # Disturbing the bias moves all keys alike, so it does not show how a rounding parts their scores.
        if op_type == "MultiHeadAttention" and any(
            is_float(x) and np.abs(x).max() > 1e3 for x in inputs[3:4]
        ):
            raise NoTruth("a rounding of such large scores decides the weights")

    def _run(self, feeds, random, sign):
        values = {**self.model.constants, **feeds}

        def disturbed(value, dtype, size=None):
            if random is None or not is_float(value):
                return value
            rounding = max(np.finfo(dtype).eps, np.finfo(self._precision).eps) / 2
            noise = sign * _ROUNDINGS * rounding * random.uniform(0.3, 1, value.shape)
            noise = noise * random.choice([-1, 1], value.shape)
            size = np.abs(value) if size is None else size
            return np.asarray(value + np.where(np.isfinite(size), noise * size, 0), value.dtype)

        for operation, step in self._steps:
            op_type, given = operation.op_type, [values[name] for name in operation.reads]
            own = next((x.dtype for x in given if is_float(x)), np.float32)
            kept = {name for at, name in enumerate(operation.inputs) if at in SETTINGS.get(op_type, ())}
            inputs = []
            for name, value in zip(operation.reads, given, strict=True):
                if is_float(value) and op_type not in IN_OWN_TYPE and name not in kept:
                    value, dtype = value.astype(np.float64), value.dtype
                    value = value if op_type in EXACT | ROUNDED_ONCE else disturbed(value, dtype)
                elif (
                    op_type == "QuantizeLinear" and name == operation.inputs[0] and self._is_paired(operation)
                ):
                    value = disturbed(value, value.dtype, np.abs(value) + 256 * np.abs(given[1]).max())
                inputs.append(value)
            try:
                results = step(inputs)
            except Exception as error:
                raise NoTruth(f"{op_type}: {error!r}") from error
            for name, result in zip(operation.writes, results, strict=True):
                if not isinstance(result, np.ndarray | np.generic):
                    raise NoTruth("only tensors are judged")
                result = np.asarray(result)
                dtype = self.model.types[name].dtype or (own if is_float(result) else result.dtype)
                if op_type in REQUANTISED:
                    limits = np.iinfo(dtype)
                    result = np.clip(result.astype(int) + sign, limits.min, limits.max)
                elif is_float(result) and np.dtype(dtype).kind == "f" and op_type not in EXACT:
                    result = disturbed(result, dtype, self._size(operation, inputs, result, dtype))
                    if sign:
                        result = _at_the_ends(result, dtype, op_type)
                values[name] = result.astype(dtype)
        return values

    def _is_paired(self, quantize):
        """Ahead of a DequantizeLinear, a tie may go either way."""
        readers = self.model.readers.get(quantize.outputs[0], ())
        return bool(readers) and all(reader.op_type == "DequantizeLinear" for reader in readers)

    def _size(self, operation, inputs, result, dtype):
        """What the result's rounding is relative to."""
        op_type, size = operation.op_type, np.abs(result)
        if op_type in ("Add", "Sub") and operation.writes[0] in self._movable:
            return size + constant_size(self.model, operation)
        if op_type in ROUNDED_ONCE:
            coarsest = self._precision if self._precision == np.float16 else dtype
            return np.where(result.astype(coarsest) == result, 0, size)
        readers = self.model.readers.get(operation.writes[0], ())
        if op_type in TAILS and all(reader.op_type == "Log" for reader in readers):
            return size
        if op_type in ("GRU", "LSTM", "RNN"):
            # A gate is accurate to a rounding of 1, and multiplies the state's terms.
            return size + 1 + max(np.abs(x).sum(-1).max(initial=0) for x in inputs[2:])
        if op_type in BLENDS and operation.attributes.get("mode", _DEFAULT_MODES.get(op_type)) != "nearest":
            return size + max(np.abs(x).max(initial=0) for x in (inputs[0], result))
        if op_type in LEVEL_OFF:
            return size + 1
        if op_type == "ReduceProd" and np.log(np.abs(inputs[0]).clip(1)).sum() > np.log(np.finfo(dtype).max):
            raise NoTruth("in some order the product overflows")
        if op_type in GATED:
            return size + sum(np.abs(x) for x in inputs)
        return size


def _is_mostly_rounding(value, play):
    return is_float(value) and play.max(initial=0) > 0.1 * np.abs(value).max(initial=0)


def _is_judged_by_parts(operation, form):
    """An operator that is not ONNX's, or that ONNX defines by one whose small results are not accurate."""
    is_foreign = operation.domain or operation.op_type == "SimplifiedLayerNormalization"
    return is_foreign or any(part.op_type in LEVEL_OFF - TAILS for part in form.operations)


def _at_the_ends(result, dtype, op_type):
    """A function may give out a little before its type does."""
    if op_type in ROUNDED_ONCE:
        return np.where(np.abs(result) < np.finfo(np.float32).tiny, 0, result)
    result = np.where(np.abs(result) < 1e-36, 0, result)
    return np.where(np.abs(result) > np.finfo(dtype).max / 2, np.copysign(np.inf, result), result)


def _step(model, operation, exact_ties):
    """onnx's evaluator, or where that has no answer, onnxruntime's float32 kernel."""
    is_nearest = operation.op_type == "Resize" and operation.attributes.get("mode", "nearest") == "nearest"
    is_lacking = operation.domain.startswith("com.") or known_fault(model, operation)
    if not is_lacking and (exact_ties or not is_nearest):
        try:
            return prepare(model, operation)
        except Exception as error:
            raise NoTruth(repr(error)) from error
    alone, (device, provider) = isolate(model, [operation]), find(REFERENCE)
    try:
        executable = provider.compile(device, alone, AS_WRITTEN, Effort())
    except UnsupportedError as error:
        raise NoTruth(str(error)) from error

    def step(inputs):
        given = dict(zip(operation.reads, inputs, strict=True))
        return executable.run([np.asarray(given[x], model.types[x].dtype, order="C") for x in alone.inputs])

    return step


def _distance(moved, exact):
    if moved.shape != exact.shape:
        raise NoTruth("rounding decides a shape")
    moved, exact = moved.astype(np.float64), exact.astype(np.float64)
    same = (moved == exact) | (np.isnan(moved) & np.isnan(exact))
    return np.where(same, 0, np.nan_to_num(np.abs(moved - exact), nan=np.inf, posinf=np.inf))


def fault(actual, answer, tolerance, *, by_element=True):
    """How an engine's output is wrong, or `None`. The tolerance scales with each element, or the largest."""
    expected, play = answer.value, answer.play
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    with np.errstate(all="ignore"):
        found, wanted = actual.astype(np.float64), expected.astype(np.float64)
        if is_float(expected):
            size = np.where(np.isfinite(wanted), np.abs(wanted), 0)
            # Engines may take subnormal values, and those just above, for zero.
            least = 1e-36 if tolerance < 1e-3 else 1e-4
            play = play + tolerance * (size if by_element else size.max(initial=0)) + least
        right = (actual == expected) | (np.isnan(found) & np.isnan(wanted)) | np.isinf(play)
        wrong = np.flatnonzero(~(right | ((play > 0) & (np.abs(found - wanted) <= play))))
    if not wrong.size:
        return None
    at = wrong[0]
    return f"{wrong.size} of {expected.size} wrong; [{at}] is {actual.flat[at]}, not {expected.flat[at]}"
