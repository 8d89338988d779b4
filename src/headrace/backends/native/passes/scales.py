"""Folds a scale for each output channel, as batch normalisation has, into the weights before it.

    (product(x, w) + b) * s + c  ==  product(x, w * s) + (b * s + c)

Rounding changes, and so may the place where a NaN or an infinity lands.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from headrace import dtypes
from headrace.backends.native.passes.weights import fixed_values
from headrace.ir import sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter


def fold_scales(program: Program) -> Program:
    return _Folder(program).run(program)


class _Affine(NamedTuple):
    product: Value
    bias: Value | None = None
    is_scaled: bool = False


class _Folder(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._fixed, self._uses = fixed_values(program), self.use_counts()
        self._affine: dict[Value, _Affine] = {}

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if old.op in ("add", "sub", "mul"):
            for x, y in [old.operands, old.operands[::-1]][: 1 if old.op == "sub" else 2]:
                is_ours = x in self._affine and self._uses[x] == 1 and x.depth == old.depth
                if is_ours and (vector := self._per_channel(y)) is not None:
                    if (form := self._extended(self._affine[x], old.op, vector)) is None:
                        break
                    self._affine[old] = form
                    return form.product if form.bias is None else form.product + form.bias
        new = super().pure(old, operands, attrs)
        if old.op == new.op and old.op in ("conv", "dot") and dtypes.is_float(old.dtype):
            weights = old.operands[1]
            has_columns = old.op == "conv" or weights.rank > attrs["batch"] + attrs["contract"]
            if has_columns and weights in self._fixed:
                self._affine[old] = _Affine(new)
        return new

    def _per_channel(self, old: Value) -> Value | None:
        """The vector that `old` repeats along all axes but the last."""
        if old.op in ("broadcast", "reshape") and old.operands[0] in self._fixed:
            source = old.operands[0]
            is_row = source.rank == 1 and sizes.same(source.size, old.shape[-1])
            if is_row and old.attrs.get("axes", (old.rank - 1,)) == (old.rank - 1,):
                return self.new[source]
        return None

    def _extended(self, form: _Affine, op: str, vector: Value) -> _Affine | None:
        product, bias, is_scaled = form
        if op == "mul":
            assert product.producer
            x, weights = product.operands
            self.b.node = product.producer.node  # its time is the product's, not the scale's
            scaled = self.b.emit(product.op, [x, weights * vector], **product.attrs)
            is_same_kind = scaled.op == product.op
            return (
                _Affine(scaled, None if bias is None else bias * vector, True)
                if is_same_kind
                else None
            )
        shift = vector if op == "add" else -vector
        if bias is None:
            return form._replace(bias=shift)
        return form._replace(bias=bias + shift) if is_scaled else None
