"""Open sizes compute as numbers do, and assume all that they answer."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trivium.graph.symbolic import Symbol
from trivium.graph.symbolic.expressions import of
from trivium.providers.wgpu.ir.indices import ravel, unravel, variable
from trivium.providers.wgpu.ir.sizes import Assumptions, at_most, divides, same

A, B = Symbol("x", 0), Symbol("x", 1)
OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
formulas = st.recursive(
    st.sampled_from("ab") | st.integers(-3, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATORS), inner, inner),
    max_leaves=6,
)
pairs = st.tuples(st.integers(0, 12), st.integers(0, 12))


def work_out(formula, a, b):
    if isinstance(formula, tuple):
        return formula[0](*(work_out(each, a, b) for each in formula[1:]))
    return {"a": a, "b": b}.get(formula, formula)


def opened(a, b):
    assumptions = Assumptions({A: a, B: b})
    return assumptions, assumptions.size(of(A)), assumptions.size(of(B))


@settings(max_examples=400)
@given(formulas, formulas, pairs, st.lists(pairs, min_size=8, max_size=8))
def test_every_answer_holds_wherever_the_assumptions_do(first, second, example, requests):
    assumptions, a, b = opened(*example)
    try:
        x, y = work_out(first, a, b), work_out(second, a, b)
    except ZeroDivisionError:
        return
    answers, is_surely_less = (x < y, x == y), at_most(x, y)
    assert assumptions.numbers(dict(zip((A, B), example, strict=True)))
    for request in (example, *requests):
        if numbers := assumptions.numbers(dict(zip((A, B), request, strict=True))):
            try:
                p, q = work_out(first, *request), work_out(second, *request)
            except ZeroDivisionError:
                continue
            assert (numbers(x), numbers(y), p < q, p == q) == (p, q, *answers)
            assert p <= q or not is_surely_less


def test_questions_about_all_sizes_assume_nothing():
    assumptions, a, b = opened(4, 4)
    assert (same(a, b), at_most(a, b), divides(4, a)) == (False, False, False)
    assert same(a * b // b, a) and at_most(a, a * b) and divides(4 * b, 8 * a * b)
    assert assumptions.numbers({A: 901, B: 1})


def test_a_size_used_as_a_number_is_fixed():
    assumptions, a, _ = opened(4, 7)
    assert list(range(a)) == [0, 1, 2, 3] and assumptions.fixed == [a]
    assert assumptions.numbers({A: 4, B: 9}) and not assumptions.numbers({A: 5, B: 7})


@pytest.mark.parametrize("heads", [1, 12])
def test_reshapes_over_open_sizes_simplify_away(heads):
    _, batch, length = opened(2, 5)
    flat, split = (batch * length, heads * 32), (batch, length, heads, 32)
    indices = tuple(map(variable, split))
    assert unravel(ravel(unravel(ravel(indices, split), flat), flat), split) == indices
