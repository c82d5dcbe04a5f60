"""Matrix products."""

from __future__ import annotations

from typing import Any

from trivium.webnn.call import Call, Recorder, T, stretches
from trivium.webnn.emitter import Emitter, Value


class Matrices(Recorder[T]):
    def matmul(self, a: T, b: T, *, label: str = "") -> T:
        """Multiply the matrices in the last two axes. The axes before them broadcast together."""
        call = Call(self, "matmul", label, a=a, b=b)
        if a.shape[-1] != b.shape[-2]:
            call.fail(
                f"a {list(a.shape)} has {a.shape[-1]} columns, but b {list(b.shape)} has {b.shape[-2]} rows"
            )
        batch = call.broadcast(**{"a's batch": a.shape[:-2], "b's batch": b.shape[:-2]})
        shape = (*batch, a.shape[-2], b.shape[-1])
        return call.result(shape, a.data_type, _product, op_type="MatMul", shape=shape)

    def gemm(
        self,
        a: T,
        b: T,
        *,
        c: T | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        a_transpose: bool = False,
        b_transpose: bool = False,
        label: str = "",
    ) -> T:
        """`alpha * a @ b + beta * c` for two matrices, either of which may be transposed first."""
        call = Call(self, "gemm", label, a=a, b=b, c=c)
        rows, columns_of_a = a.shape[::-1] if a_transpose else a.shape
        rows_of_b, columns = b.shape[::-1] if b_transpose else b.shape
        if columns_of_a != rows_of_b:
            call.fail(f"a has {columns_of_a} columns but b has {rows_of_b} rows. Check the transposes")
        shape = (rows, columns)
        if c is not None and not stretches(c.shape, shape):
            call.fail(f"c {list(c.shape)} does not broadcast to the product's shape, {list(shape)}")
        return call.result(
            shape,
            a.data_type,
            _product,
            op_type="Gemm",
            shape=shape,
            alpha=call.finite("alpha", alpha, a.data_type),
            beta=call.finite("beta", beta, a.data_type),
            transA=int(bool(a_transpose)),
            transB=int(bool(b_transpose)),
        )


def _product(emit: Emitter, a: Value, *rest: Value | None, op_type: str, **attributes: Any) -> Value:
    return emit.node(op_type, a, *rest, **attributes)
