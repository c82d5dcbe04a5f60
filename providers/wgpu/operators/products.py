"""Matrix products: `MatMul`, `Gemm` and `Einsum`."""

from __future__ import annotations

from collections.abc import Sequence

from trivium.providers.wgpu.ir import layers
from trivium.providers.wgpu.ir.node import Refusal, Value
from trivium.providers.wgpu.ir.tensor import Indices, Tensor, cast, elementwise, reduce, transpose
from trivium.providers.wgpu.operators.call import Call, is_float, widen


def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return cast(layers.matmul(widen(a), widen(b)), a.dtype)


def scaled(tensor: Tensor, factor: float) -> Tensor:
    if not is_float(tensor) and not float(factor).is_integer():
        raise Refusal(f"scaling {tensor.dtype.name} by {factor} would have to round through float32")
    return tensor if factor == 1 else elementwise(lambda x: x * factor, tensor)


def biased(tensor: Tensor, bias: Tensor | None) -> Tensor:
    return tensor if bias is None else elementwise(lambda x, b: x + b, tensor, widen(bias))


def swapped(x: Tensor) -> Tensor:
    """With its last two axes exchanged, if it has two."""
    return transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2)) if x.rank > 1 else x


def gemm(
    call: Call,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Tensor:
    left, right = swapped(a) if transA else a, swapped(b) if transB else b
    product = scaled(layers.matmul(widen(left), widen(right)), alpha)
    return cast(biased(product, None if c is None or beta == 0 else scaled(widen(c), beta)), a.dtype)


_Term = tuple[Tensor, Sequence[str]]
"""A tensor and a label for each axis. The axes under an ellipsis are labelled by their place from its end."""


def einsum(call: Call, *tensors: Tensor, equation: str) -> Tensor:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    texts = given.split(",")
    terms: list[_Term] = [
        (widen(tensor), _labels(text, tensor.rank - len(text) + 3))
        for tensor, text in zip(tensors, texts, strict=True)
    ]
    sizes: dict[str, int] = {}
    for tensor, labels in terms:
        for label, size in zip(labels, tensor.shape, strict=True):
            sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
    if not arrow:
        wanted = "..." + "".join(sorted(each for each in given if each.isalpha() and given.count(each) == 1))
    output = _labels(wanted, sum(label.isdigit() for label in sizes))
    while len(terms) > 2:
        pair, terms = terms[:2], terms[2:]
        needed = {*output, *(label for _, labels in terms for label in labels)}
        kept = [label for label in dict.fromkeys((*pair[0][1], *pair[1][1])) if label in needed]
        terms.insert(0, (_contract(pair, kept, sizes), kept))
    return cast(_contract(terms, output, sizes), tensors[0].dtype)


def _labels(text: str, hidden: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    return [*before, *map(str, range(hidden if ellipsis else 0, 0, -1)), *after]


def _contract(terms: Sequence[_Term], kept: Sequence[str], sizes: dict[str, int]) -> Tensor:
    summed = [label for label in sizes if label not in kept and any(label in labels for _, labels in terms)]

    def term(i: Indices, r: Indices) -> Value:
        at = dict(zip((*kept, *summed), (*i, *r), strict=True))
        first, *other = (tensor[[at[label] for label in labels]] for tensor, labels in terms)
        return first * other[0] if other else first

    return reduce([sizes[label] for label in kept], [sizes[label] for label in summed], "add", 0, term)
