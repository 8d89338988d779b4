"""The fused LSTM and GRU cells, whole LSTM sequences, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headrace import dtypes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


class Activations(NamedTuple):
    """What an LSTM cell computes, under the names of the ops' outputs."""

    i: Value
    cs: Value
    f: Value
    o: Value
    ci: Value
    co: Value


@dataclass(frozen=True)
class Cell:
    """An LSTM's weights. The methods take any number of leading axes."""

    b: OpBuilder
    from_input: Value
    from_state: Value
    bias: Value
    peepholes: Sequence[Value]
    """To the input, forget and output gates; or none."""
    order: str
    """Of the gates in the weights' columns, where `c` is the candidate."""

    @staticmethod
    def of(b: OpBuilder, x: Shape, tensors: Sequence[Value], use_peephole: bool) -> Cell:
        cs, h, weights, *peepholes, bias = tensors
        require_rank(cs, 2, "cs_prev")
        (batch, inputs), units = x[-2:], cs.shape[1]
        require_shape(cs.shape, (batch, units), "cs_prev")
        require_shape(h.shape, (batch, units), "h_prev")
        require_shape(weights.shape, (inputs + units, 4 * units), "w")
        require_shape(bias.shape, (4 * units,), "b")
        for peephole in peepholes if use_peephole else ():
            require_shape(peephole.shape, (units,), "a peephole's weights")
        parts = b.slice_axis(weights, 0, 0, inputs), b.slice_axis(weights, 0, inputs, units)
        order = "ifco" if b.node_op.endswith("V2") else "icfo"
        return Cell(b, *parts, bias, peepholes if use_peephole else (), order)

    def project(self, x: Value) -> Value:
        """The part of the gates that does not depend on the state."""
        return x @ self.from_input + self.bias

    def forward(
        self, projected: Value, cs_prev: Value, h_prev: Value, forget_bias: float, clip: float
    ) -> Activations:
        b, gates, units = self.b, projected + h_prev @ self.from_state, cs_prev.shape[-1]
        i, c, f, o = (b.slice_axis(gates, -1, self.order.index(g) * units, units) for g in "icfo")
        if forget_bias:
            f = f + forget_bias
        if self.peepholes:
            i, f = i + cs_prev * self.peepholes[0], f + cs_prev * self.peepholes[1]
        i, ci, f = b.logistic(i), b.tanh(c), b.logistic(f)
        cs = i * ci + f * cs_prev
        if clip > 0:
            cs = b.clip(cs, -clip, clip)
        o = b.logistic(o + cs * self.peepholes[2] if self.peepholes else o)
        return Activations(i, cs, f, o, ci, b.tanh(cs))

    def backward(
        self, saved: Activations, cs_prev: Value, d_cs: Value, d_h: Value
    ) -> tuple[Value, Value]:
        """The gradients of the previous cell state and of the gates. Clipping is ignored."""
        i, _, f, o, ci, co = saved
        d_o = o * (1 - o) * d_h * co
        d_cs = (1 - co * co) * d_h * o + d_cs
        if self.peepholes:
            d_cs = d_cs + d_o * self.peepholes[2]
        d_i, d_f = i * (1 - i) * d_cs * ci, f * (1 - f) * d_cs * cs_prev
        d_prev = d_cs * f
        if self.peepholes:
            d_prev = d_prev + d_i * self.peepholes[0] + d_f * self.peepholes[1]
        gates = {"i": d_i, "c": (1 - ci * ci) * d_cs * i, "f": d_f, "o": d_o}
        return d_prev, self.b.concat([gates[gate] for gate in self.order], -1)

    def peephole_gradients(self, d_gates: Value, cs_prev: Value, cs: Value) -> list[Value]:
        b, units = self.b, cs.shape[-1]
        if not self.peepholes:
            return [b.zeros((units,), cs.dtype)] * 3
        gates = (b.slice_axis(d_gates, -1, self.order.index(g) * units, units) for g in "ifo")
        seen = cs_prev, cs_prev, cs
        return [b.sum(gate * state, range(cs.rank - 1)) for gate, state in zip(gates, seen)]


def _narrowed(b: OpBuilder, results: Sequence[Value], like: Value) -> tuple[Value, ...]:
    return tuple(b.convert(result, like.dtype) for result in results)


def _require_alike(tensors: Sequence[Value], shape: Shape) -> None:
    for tensor in tensors:
        require_shape(tensor.shape, shape, "each activation and gradient")


@lowering("LSTMBlockCell")
def lstm_cell(
    b: OpBuilder, x: Value, *rest: Value, forget_bias: float, cell_clip: float, use_peephole: bool
) -> tuple[Value, ...]:
    require_rank(x, 2, "x")
    tensors = list(map(b.widen, rest))
    cell = Cell.of(b, x.shape, tensors, use_peephole)
    step = cell.forward(cell.project(b.widen(x)), tensors[0], tensors[1], forget_bias, cell_clip)
    return _narrowed(b, [*step, step.o * step.co], x)


@lowering("LSTMBlockCellGrad")
def lstm_cell_grad(b: OpBuilder, x: Value, *rest: Value, use_peephole: bool) -> tuple[Value, ...]:
    require_rank(x, 2, "x")
    tensors = list(map(b.widen, rest))
    cell, cs_prev = Cell.of(b, x.shape, tensors[:7], use_peephole), tensors[0]
    _require_alike(tensors[7:], cs_prev.shape)
    saved, (d_cs, d_h) = Activations(*tensors[7:13]), tensors[13:]
    d_prev, d_gates = cell.backward(saved, cs_prev, d_cs, d_h)
    return _narrowed(b, [d_prev, d_gates, *cell.peephole_gradients(d_gates, cs_prev, saved.cs)], x)


def _length(b: OpBuilder, seq_len_max: Value, x: Value) -> Value:
    require_rank(x, 3, "x")
    require_rank(seq_len_max, 0, "seq_len_max")
    fits = (seq_len_max >= 0) & (seq_len_max <= x.shape[0])
    b.check(fits, "seq_len_max is {}, which is outside the sequence", seq_len_max)
    return seq_len_max


def at_time(b: OpBuilder, sequence: Value, time: Value) -> Value:
    return b.dynamic_slice(sequence, [time, 0, 0], (1, *sequence.shape[1:]))[0]


def put_at_time(b: OpBuilder, sequence: Value, time: Value, step: Value) -> Value:
    return b.dynamic_update_slice(sequence, step[None], [time, 0, 0])


def _delayed(b: OpBuilder, first: Value, sequence: Value) -> Value:
    return b.slice_axis(b.concat([first[None], sequence]), 0, 0, sequence.shape[0])


def _until(b: OpBuilder, sequence: Value, length: Value) -> Value:
    return b.select(b.positions(sequence.shape, 0, dtypes.INT64) < length, sequence, 0)


@lowering("BlockLSTM", "BlockLSTMV2")
def lstm_sequence(
    b: OpBuilder,
    seq_len_max: Value,
    x: Value,
    *rest: Value,
    forget_bias: float = 0,
    cell_clip: float,
    use_peephole: bool,
) -> tuple[Value, ...]:
    length, tensors = _length(b, seq_len_max, x), list(map(b.widen, rest))
    cell, (cs_first, h_first) = Cell.of(b, x.shape, tensors, use_peephole), tensors[:2]
    projected = cell.project(b.widen(x))

    def advance(time: Value, cs: Value, h: Value, all_cs: Value, all_h: Value) -> list[Value]:
        step = cell.forward(at_time(b, projected, time), cs, h, forget_bias, cell_clip)
        h = step.o * step.co
        return [
            time + 1,
            step.cs,
            h,
            put_at_time(b, all_cs, time, step.cs),
            put_at_time(b, all_h, time, h),
        ]

    empty = b.zeros((x.shape[0], *cs_first.shape), cs_first.dtype)
    initial = [b.const(0, dtypes.INT64), cs_first, h_first, empty, empty]
    *_, cs, h = b.while_loop(lambda time, *_: time < length, advance, initial)
    # Only training reads the gates. Computed again here, they cost inference nothing.
    before = _delayed(b, cs_first, cs), _delayed(b, h_first, h)
    steps = cell.forward(projected, *before, forget_bias, cell_clip)
    i, _, f, o, ci, co = (_until(b, activation, length) for activation in steps)
    return _narrowed(b, [i, cs, f, o, ci, co, h], x)


@lowering("BlockLSTMGrad", "BlockLSTMGradV2")
def lstm_sequence_grad(
    b: OpBuilder, seq_len_max: Value, x: Value, *rest: Value, use_peephole: bool
) -> tuple[Value, ...]:
    length, tensors = _length(b, seq_len_max, x), list(map(b.widen, rest))
    cell, (cs_first, h_first) = Cell.of(b, x.shape, tensors[:7], use_peephole), tensors[:2]
    _require_alike(tensors[7:], (x.shape[0], *cs_first.shape))
    saved, (h, all_d_cs, all_d_h) = Activations(*tensors[7:13]), tensors[13:]
    cs_prev, to_state = _delayed(b, cs_first, saved.cs), b.transpose(cell.from_state, [1, 0])

    def retreat(time: Value, d_cs: Value, d_h: Value, all_d_gates: Value) -> list[Value]:
        step = Activations(*(at_time(b, activation, time) for activation in saved))
        d_cs, d_h = d_cs + at_time(b, all_d_cs, time), d_h + at_time(b, all_d_h, time)
        d_cs, d_gates = cell.backward(step, at_time(b, cs_prev, time), d_cs, d_h)
        return [time - 1, d_cs, d_gates @ to_state, put_at_time(b, all_d_gates, time, d_gates)]

    zeros = b.zeros(cs_first.shape, cs_first.dtype)
    initial = [length - 1, zeros, zeros, b.zeros((*x.shape[:2], *cell.bias.shape), zeros.dtype)]
    _, d_cs, d_h, d_gates = b.while_loop(lambda time, *_: time >= 0, retreat, initial)
    # What lies past the length may be anything, even NaN.
    seen = _until(b, b.concat([b.widen(x), _delayed(b, h_first, h)], 2), length)
    d_weights = b.dot(b.move_axis(seen, 2, 0), d_gates, contract=2)
    states = _until(b, cs_prev, length), _until(b, saved.cs, length)
    d_peepholes = cell.peephole_gradients(d_gates, *states)
    d_x = d_gates @ b.transpose(cell.from_input, [1, 0])
    return _narrowed(b, [d_x, d_cs, d_h, d_weights, *d_peepholes, b.sum(d_gates, [0, 1])], x)


def _check_gru(x: Value, h: Value, w_ru: Value, w_c: Value, b_ru: Value, b_c: Value) -> None:
    require_rank(x, 2, "x")
    require_rank(h, 2, "h_prev")
    (batch, inputs), units = x.shape, h.shape[1]
    require_shape(h.shape, (batch, units), "h_prev")
    require_shape(w_ru.shape, (inputs + units, 2 * units), "w_ru")
    require_shape(w_c.shape, (inputs + units, units), "w_c")
    require_shape(b_ru.shape, (2 * units,), "b_ru")
    require_shape(b_c.shape, (units,), "b_c")


@lowering("GRUBlockCell")
def gru_cell(
    b: OpBuilder, x: Value, h: Value, w_ru: Value, w_c: Value, b_ru: Value, b_c: Value
) -> tuple[Value, ...]:
    _check_gru(x, h, w_ru, w_c, b_ru, b_c)
    gates, units = b.logistic(b.concat([x, h], 1) @ w_ru + b_ru), h.shape[1]
    reset, update = b.slice_axis(gates, 1, 0, units), b.slice_axis(gates, 1, units, units)
    candidate = b.tanh(b.concat([x, h * reset], 1) @ w_c + b_c)
    return reset, update, candidate, update * (h - candidate) + candidate


@lowering("GRUBlockCellGrad")
def gru_cell_grad(
    b: OpBuilder, x: Value, h: Value, w_ru: Value, w_c: Value, b_ru: Value, b_c: Value, *rest: Value
) -> tuple[Value, ...]:
    _check_gru(x, h, w_ru, w_c, b_ru, b_c)
    _require_alike(rest, h.shape)
    (reset, update, candidate, d_h), inputs, units = rest, x.shape[1], h.shape[1]

    def through(gradient: Value, weights: Value) -> tuple[Value, Value]:
        both = gradient @ b.transpose(weights, [1, 0])
        return b.slice_axis(both, 1, 0, inputs), b.slice_axis(both, 1, inputs, units)

    d_candidate = d_h * (1 - update) * (1 - candidate * candidate)
    d_x, d_reset_h = through(d_candidate, w_c)
    d_reset = d_reset_h * h * reset * (1 - reset)
    d_gates = b.concat([d_reset, d_h * (h - candidate) * update * (1 - update)], 1)
    d_x_by_gates, d_h_by_gates = through(d_gates, w_ru)
    return d_x + d_x_by_gates, d_h_by_gates + d_reset_h * reset + d_h * update, d_candidate, d_gates
