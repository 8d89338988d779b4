"""One direction of one layer of a cuDNN network: its run over a sequence, and its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headrace.dtypes import INT32
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.networks.recurrent import at_time, put_at_time

GATES = {"rnn_relu": 1, "rnn_tanh": 1, "lstm": 4, "gru": 3}
"""An LSTM's are input, forget, candidate and output. A GRU's are reset, update and candidate."""

State = Sequence[Value]
"""The hidden state and, in an LSTM, the cell state."""


class Weights(NamedTuple):
    """The matrices have the rows of one gate after another."""

    from_input: Value
    """It has no columns where the input goes to each gate as it is."""
    from_state: Value
    projection: Value
    """Of the hidden state. It has no rows where there is none."""
    input_bias: Value
    state_bias: Value


@dataclass(frozen=True)
class Layer:
    """Sequences are [time, batch, width]. Past its length, a member's outputs are zero."""

    b: OpBuilder
    mode: str
    weights: Weights
    skips_input: bool
    projects: bool
    is_reversed: bool
    lengths: Value | None

    def _times(self, x: Value, matrix: Value) -> Value:
        return self.b.dot(x, self.b.transpose(matrix, (1, 0)))

    def _split(self, gates: Value) -> list[Value]:
        units = gates.shape[-1] // GATES[self.mode]
        return [self.b.slice_axis(gates, -1, i * units, units) for i in range(GATES[self.mode])]

    def _from_input(self, x: Value) -> Value:
        if self.skips_input:
            return self.b.concat([x] * GATES[self.mode], -1) + self.weights.input_bias
        return self._times(x, self.weights.from_input) + self.weights.input_bias

    def _step(self, given: Value, state: State) -> tuple[list[Value], list[Value]]:
        """The next state, and the activations that its gradient needs."""
        b, own = self.b, self._times(state[0], self.weights.from_state) + self.weights.state_bias
        if self.mode == "lstm":
            i, f, g, o = self._split(given + own)
            i, f, g, o = b.logistic(i), b.logistic(f), b.tanh(g), b.logistic(o)
            squashed = b.tanh(c := f * state[1] + i * g)
            h = (
                self._times(o * squashed, self.weights.projection)
                if self.projects
                else o * squashed
            )
            return [h, c], [i, f, g, o, squashed]
        if self.mode == "gru":
            xs, hs = self._split(given), self._split(own)
            reset, update = b.logistic(xs[0] + hs[0]), b.logistic(xs[1] + hs[1])
            new = b.tanh(xs[2] + reset * hs[2])
            return [(1 - update) * new + update * state[0]], [reset, update, new, hs[2]]
        h = b.tanh(given + own) if self.mode == "rnn_tanh" else b.maximum(given + own, 0)
        return [h], [h]

    def _step_back(self, saved: State, state: State, d: State) -> tuple[list[Value], Value, Value]:
        """The gradients of the earlier state, of the input's share of the gates, and of its own."""
        b = self.b
        if self.mode == "lstm":
            i, f, g, o, squashed = saved
            d_h = b.dot(d[0], self.weights.projection) if self.projects else d[0]
            d_c = d[1] + d_h * o * (1 - squashed * squashed)
            parts = [d_c * g * i * (1 - i), d_c * state[1] * f * (1 - f), d_c * i * (1 - g * g)]
            gates = b.concat([*parts, d_h * squashed * o * (1 - o)], -1)
            return [b.dot(gates, self.weights.from_state), d_c * f], gates, gates
        if self.mode == "gru":
            reset, update, new, held = saved
            d_new = d[0] * (1 - update) * (1 - new * new)
            parts = [
                d_new * held * reset * (1 - reset),
                d[0] * (state[0] - new) * update * (1 - update),
            ]
            own = b.concat([*parts, d_new * reset], -1)
            d_h = b.dot(own, self.weights.from_state) + d[0] * update
            return [d_h], b.concat([*parts, d_new], -1), own
        (h,) = saved
        gates = d[0] * (1 - h * h) if self.mode == "rnn_tanh" else b.select(h > 0, d[0], 0)
        return [b.dot(gates, self.weights.from_state)], gates, gates

    def _scan(
        self,
        step: Callable[[Value, State], tuple[State, State]],
        state: State,
        like: Sequence[Value],
        is_reversed: bool,
    ) -> tuple[list[Value], list[Value]]:
        """`step` gives the next state and a row of each sequence, typed as in `like`."""
        b, count, held = self.b, like[0].shape[0], len(state)

        def advance(done: Value, *carried: Value) -> list[Value]:
            time = b.const(count - 1, INT32) - done if is_reversed else done
            after, rows = step(time, carried[:held])
            if self.lengths is not None:
                is_live = (time < self.lengths)[:, None]
                after = [b.select(is_live, new, old) for new, old in zip(after, carried)]
                rows = [b.select(is_live, row, 0) for row in rows]
            written = (put_at_time(b, xs, time, x) for xs, x in zip(carried[held:], rows))
            return [done + 1, *after, *written]

        initial = [b.const(0, INT32), *state, *(b.zeros(x.shape, x.dtype) for x in like)]
        _, *ends = b.while_loop(lambda done, *_: done < count, advance, initial)
        return ends[:held], ends[held:]

    def _like(self, x: Value, rows: Sequence[Value]) -> list[Value]:
        return [self.b.placeholder(x.dtype, (*x.shape[:2], row.shape[-1])) for row in rows]

    def run(self, x: Value, initial: State) -> tuple[Value, list[Value]]:
        """The outputs and the last state."""
        given = self._from_input(x)

        def step(time: Value, state: State) -> tuple[State, State]:
            after, _ = self._step(at_time(self.b, given, time), state)
            return after, after[:1]

        last, (y,) = self._scan(step, initial, self._like(x, initial[:1]), self.is_reversed)
        return y, last

    def gradients(
        self, x: Value, initial: State, d_y: Value, d_last: State
    ) -> tuple[Value, list[Value], Weights]:
        """Of the input, the first state and the weights. It runs the layer again."""
        b, weights = self.b, self.weights
        if self.lengths is not None:  # what lies past a length may be anything, even NaN
            x = b.select(b.positions(x.shape, 0) < self.lengths[:, None], x, 0)
        given = self._from_input(x)

        def step(time: Value, state: State) -> tuple[State, State]:
            return self._step(at_time(b, given, time), state)[0], state

        _, before = self._scan(step, initial, self._like(x, initial), self.is_reversed)
        saved = self._step(given, before)[1]

        def step_back(time: Value, d: State) -> tuple[State, State]:
            d = [d[0] + at_time(b, d_y, time), *d[1:]]
            now = ([at_time(b, each, time) for each in sequences] for sequences in (saved, before))
            earlier, *gates = self._step_back(next(now), next(now), d)
            return earlier, [*gates, d[0]]

        like = self._like(x, [given, given, d_y])
        d_first, (d_given, d_own, d_h) = self._scan(step_back, d_last, like, not self.is_reversed)

        def outer(d: Value, seen: Value) -> Value:
            return b.dot(b.move_axis(d, 2, 0), seen, contract=2)

        d_weights = Weights(
            weights.from_input if self.skips_input else outer(d_given, x),
            outer(d_own, before[0]),
            outer(d_h, saved[3] * saved[4]) if self.projects else weights.projection,
            b.sum(d_given, (0, 1)),
            b.sum(d_own, (0, 1)),
        )
        if self.skips_input:
            return b.sum(b.stack(self._split(d_given)), [0]), d_first, d_weights
        return b.dot(d_given, weights.from_input), d_first, d_weights
