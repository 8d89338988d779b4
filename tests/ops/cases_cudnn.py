"""TensorFlow has only GPU kernels of these ops. It runs cuDNN's documented equations instead."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from op_cases import Program, normal

raw = tf.raw_ops
GATES = {"rnn_relu": 1, "rnn_tanh": 1, "lstm": 4, "gru": 3}
STEPS, BATCH, UNITS = 4, 3, 5


@dataclass
class Network:
    mode: str
    layers: int = 1
    directions: int = 1
    inputs: int = 2
    projection: int = 0
    input_mode: str = "linear_input"
    lengths: list | None = None
    time_major: bool = True
    dtype: str = "float32"

    def __post_init__(self):
        self.count, self.width = self.layers * self.directions, self.projection or UNITS
        self.skips = self.input_mode != "linear_input"
        direction = "bidirectional" if self.directions == 2 else "unidirectional"
        self.attrs = {"rnn_mode": self.mode, "input_mode": self.input_mode, "direction": direction}
        self.attrs |= {"num_proj": self.projection} if self.projection else {}
        gates, self.matrices = GATES[self.mode], []
        for index in range(self.count):
            first = 0 if self.skips else self.inputs
            columns = first if index < self.directions else self.directions * self.width
            self.matrices += [(UNITS, columns)] * gates + [(UNITS, self.width)] * gates
            self.matrices += [(self.width, UNITS)] * bool(self.projection)
        self.shapes = self.matrices + [(UNITS,)] * (2 * gates * self.count)
        self.sizes = [int(np.prod(shape)) for shape in self.shapes]

    def canonical(self, params):
        parts = [*map(tf.reshape, tf.split(params, self.sizes), self.shapes)]
        return parts[: len(self.matrices)], parts[len(self.matrices) :]

    def step(self, x, h, c, matrices, biases, skips):
        gates = GATES[self.mode]
        given = [x if skips else tf.matmul(x, w, transpose_b=True) for w in matrices[:gates]]
        own = [tf.matmul(h, w, transpose_b=True) for w in matrices[gates : 2 * gates]]
        terms = [*map(tf.add, given + own, biases)]
        sums = [*map(tf.add, terms[:gates], terms[gates:])]
        if self.mode == "lstm":
            c = tf.sigmoid(sums[1]) * c + tf.sigmoid(sums[0]) * tf.tanh(sums[2])
            h = tf.sigmoid(sums[3]) * tf.tanh(c)
            return tf.matmul(h, matrices[-1], transpose_b=True) if self.projection else h, c
        if self.mode == "gru":
            new, kept = tf.tanh(terms[2] + tf.sigmoid(sums[0]) * terms[5]), tf.sigmoid(sums[1])
            return (1 - kept) * new + kept * h, c
        return (tf.tanh if self.mode == "rnn_tanh" else tf.nn.relu)(sums[0]), c

    def by_equations(self, x, first_h, first_c, params):
        matrices, biases = (iter(parts) for parts in self.canonical(params))
        lengths = tf.constant(self.lengths or [STEPS] * BATCH)[:, None]
        rows, last = tf.unstack(x, STEPS, int(not self.time_major)), []
        hs, cs = (tf.reshape(s, [self.count, BATCH, -1]) for s in (first_h, first_c))
        for layer in range(self.layers):
            outputs = [[] for _ in rows]
            for order in (range(STEPS), range(STEPS)[::-1])[: self.directions]:
                w = [next(matrices) for _ in range(len(self.matrices) // self.count)]
                bias = [next(biases) for _ in range(2 * GATES[self.mode])]
                state = hs[len(last)], cs[len(last)]
                for t in order:
                    new = self.step(rows[t], *state, w, bias, self.skips and not layer)
                    state = [tf.where(t < lengths, *pair) for pair in zip(new, state)]
                    outputs[t].append(tf.where(t < lengths, new[0], tf.zeros_like(new[0])))
                last.append(state)
            rows = [tf.concat(both, 1) for both in outputs]
        states = [tf.reshape(s, tf.shape(like)) for s, like in zip(zip(*last), (first_h, first_c))]
        return [tf.stack(rows, int(not self.time_major)), *states][: 2 + (self.mode == "lstm")]

    def by_op(self, op, x, h, c, params):
        attrs = dict(self.attrs)
        if op.endswith("V3"):
            attrs |= {
                "sequence_lengths": self.lengths or [STEPS] * BATCH,
                "time_major": self.time_major,
            }
        results = getattr(raw, op)(input=x, input_h=h, input_c=c, params=params, **attrs)
        return list(results[: 2 + (self.mode == "lstm")])

    def call(self):
        shapes = [
            (STEPS, BATCH, self.inputs),
            *((self.count, BATCH, n) for n in (self.width, UNITS)),
        ]
        shapes = shapes if self.time_major else [(b, a, n) for a, b, n in shapes]
        shapes.append((sum(self.sizes),))
        return tuple((normal(*s, seed=i) / 2).astype(self.dtype) for i, s in enumerate(shapes))


def running(version, label, *, with_gradients=False, **description):
    network, op = Network(**description), f"CudnnRNN{version}"
    network.dtype = "float64" if with_gradients else network.dtype

    def finished(results, x, h, c, params):
        if not with_gradients:
            return results
        loss = sum(tf.reduce_sum(tf.sin(y)) for y in results)
        return tf.gradients(loss, [x, h, params, c][: len(results) + 1])

    return Program(
        f"CudnnRNNBackprop{version}" if with_gradients else op,
        label,
        lambda *inputs: finished(network.by_op(op, *inputs), *inputs),
        [network.call()],
        equivalent=lambda *inputs: finished(network.by_equations(*inputs), *inputs),
        known_rank=with_gradients,
        resize=False,
    )


def converting(version, label, **description):
    network = Network(**description)
    sizes = {"num_layers": network.layers, "num_units": UNITS, "input_size": network.inputs}
    weights, biases = len(network.matrices), len(network.shapes) - len(network.matrices)
    counts = {"num_params_weights": weights, "num_params_biases": biases}
    ops = [f"CudnnRNN{kind}{version}" for kind in ("ParamsToCanonical", "CanonicalToParams")]

    def build(params):
        given = sizes | network.attrs
        to_canonical, to_params = (getattr(raw, op) for op in ops)
        parts = to_canonical(
            params=params, **given, **counts if version else {"num_params": weights}
        )
        size = raw.CudnnRNNParamsSize(T=params.dtype, S=tf.int32, **given)
        return parts, to_params(weights=parts[0], biases=parts[1], **given), size

    return Program(
        " ".join([*ops, "CudnnRNNParamsSize"]),
        label,
        build,
        [network.call()[-1:]],
        equivalent=lambda params: (network.canonical(params), params + 0, tf.size(params)[None]),
        resize=False,
    )


DEEP = {"layers": 2, "directions": 2}
UNEVEN = {"lengths": [4, 0, 2]}

CASES = [
    running("", "lstm", mode="lstm"),
    running("", "both_ways", mode="gru", directions=2),
    running("V2", "relu", mode="rnn_relu", layers=2, dtype="float64"),
    running("V2", "skipping", mode="rnn_tanh", inputs=UNITS, input_mode="skip_input"),
    running("V3", "projected", mode="lstm", projection=2, **DEEP, **UNEVEN),
    running("V3", "batch_major", mode="gru", time_major=False, **UNEVEN),
    running("", "gru", with_gradients=True, mode="gru", inputs=UNITS, input_mode="auto_select"),
    running("V2", "tanh", with_gradients=True, mode="rnn_tanh", layers=2),
    running(
        "V3", "projected", with_gradients=True, mode="lstm", projection=2, directions=2, **UNEVEN
    ),
    converting("", "gru", mode="gru", **DEEP),
    converting("V2", "projected", mode="lstm", projection=2, layers=2),
]
