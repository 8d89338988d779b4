"""cuDNN's recurrent networks, which models that were saved on a GPU hold.

All parameters are in one vector: first the matrices and then the biases, each by layer and then by
direction.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.dtypes import INT8, DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.networks.cudnn_cells import GATES, Layer, State, Weights
from headrace.ops.random import distributions, philox
from headrace.ops.registry import lowering

_MOST_LAYERS = 1024


@dataclass(frozen=True)
class Network:
    b: OpBuilder
    mode: str
    directions: int
    layers: int
    inputs: Size
    units: Size
    projection: int
    skips_input: bool

    @staticmethod
    def of(b: OpBuilder, layers: int, units: Size, inputs: Size) -> Network:
        """The rest comes from the attrs, which all of the family share."""
        attrs = b.context.node.attrs
        mode, projection = attrs["rnn_mode"], attrs.get("num_proj", 0)
        if not 0 < layers <= _MOST_LAYERS or units < 1 or inputs < 1:
            counts = f"{layers} layers of {units} units on {inputs} inputs"
            raise InvalidArgumentError(f"{counts}: each must be positive, and the layers few")
        if projection and (mode != "lstm" or not 0 < projection <= units):
            raise InvalidArgumentError(f"only an LSTM has num_proj, of at most its {units} units")
        skips = attrs["input_mode"] != "linear_input" and inputs == units
        if attrs["input_mode"] == "skip_input" and not skips:
            raise InvalidArgumentError(f"skip_input needs {units} inputs, not {inputs}")
        directions = 2 if attrs["direction"] == "bidirectional" else 1
        return Network(b, mode, directions, layers, inputs, units, projection, skips)

    @property
    def count(self) -> int:
        """Each direction of each layer has weights and a state of its own."""
        return self.layers * self.directions

    def shapes(self) -> list[Shape]:
        """Of the parts of the vector: three matrices for each of `count`, then two biases each."""
        rows, width = GATES[self.mode] * self.units, self.projection or self.units
        first = 0 if self.skips_input else self.inputs
        shapes: list[Shape] = []
        for index in range(self.count):
            inputs = first if index < self.directions else self.directions * width
            shapes += (rows, inputs), (rows, width), (self.projection, self.units)
        return shapes + [(rows,)] * (2 * self.count)

    def canonical_shapes(self) -> tuple[list[Shape], list[Shape]]:
        """A matrix and a bias for each gate, in the same order."""
        gates, parts = GATES[self.mode], self.shapes()[: 3 * self.count]
        matrices: list[Shape] = []
        for from_input, from_state, projection in zip(parts[::3], parts[1::3], parts[2::3]):
            matrices += [(self.units, from_input[1])] * gates + [
                (self.units, from_state[1])
            ] * gates
            matrices += [projection] * bool(self.projection)
        return matrices, [(self.units,)] * (2 * gates * self.count)

    def split(self, params: Value, shapes: Sequence[Shape]) -> list[Value]:
        b, parts = self.b, list[Value]()
        start: Size = 0
        require_shape(params.shape, [sum(map(sizes.product, shapes))], "params")
        for shape in shapes:
            parts.append(b.reshape(b.slice_axis(params, 0, start, sizes.product(shape)), shape))
            start += parts[-1].size
        return parts

    def stack(self, params: Value, lengths: Value | None) -> list[Layer]:
        parts = self.split(params, self.shapes())
        biases = parts[3 * self.count :]
        return [
            Layer(
                self.b,
                self.mode,
                Weights(*parts[3 * index : 3 * index + 3], *biases[2 * index : 2 * index + 2]),
                skips_input=self.skips_input and index < self.directions,
                projects=bool(self.projection),
                is_reversed=index % self.directions == 1,
                lengths=lengths,
            )
            for index in range(self.count)
        ]


def _joined(b: OpBuilder, parts: Sequence[Value]) -> Value:
    return b.concat([b.reshape(x, [x.size]) for x in parts])


def _described(b: OpBuilder, layers: Value, units: Value, inputs: Value) -> Network:
    return Network.of(
        b, *(b.integer(require_rank(x, 0, "a size")) for x in (layers, units, inputs))
    )


@lowering("CudnnRNNParamsSize")
def params_size(b: OpBuilder, layers: Value, units: Value, inputs: Value, *, S: DType) -> Value:
    total = sum(map(sizes.product, _described(b, layers, units, inputs).shapes()))
    if total >= 1 << 31:
        raise InvalidArgumentError(f"{total} parameters are too many")
    return b.from_sizes([total], S)


@lowering("CudnnRNNParamsToCanonical", "CudnnRNNParamsToCanonicalV2")
def to_canonical(
    b: OpBuilder, layers: Value, units: Value, inputs: Value, params: Value
) -> tuple[list[Value], list[Value]]:
    network = _described(b, layers, units, inputs)
    matrices, biases = network.canonical_shapes()
    parts = network.split(params, matrices + biases)
    return parts[: len(matrices)], parts[len(matrices) :]


@lowering("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2")
def from_canonical(
    b: OpBuilder, layers: Value, units: Value, inputs: Value, *groups: list[Value]
) -> Value:
    """Only the number of elements counts: TF1's savers give flat matrices."""
    for parts, shapes in zip(groups, _described(b, layers, units, inputs).canonical_shapes()):
        have, wanted = [x.size for x in parts], [*map(sizes.product, shapes)]
        if have != wanted:
            raise InvalidArgumentError(f"weights or biases have {have} elements, not {wanted}")
    return _joined(b, [x for parts in groups for x in parts])


class _Run:
    """A network with its inputs, in float32 for a half type and with time as the first axis."""

    def __init__(self, b: OpBuilder, inputs: Sequence[Value], lengths: Value | None) -> None:
        (x, h, c, params), attrs = inputs, b.context.node.attrs
        self.b, self.dtype, self.time_major = b, x.dtype, attrs.get("time_major", True)
        self.x = self.sequence(x)
        self.given = [
            require_rank(s, 3, "a state") for s in (h, c)[: 1 + (attrs["rnn_mode"] == "lstm")]
        ]
        steps, batch, width = self.x.shape
        count, units = h.shape[0 if self.time_major else 1], self.given[-1].shape[2]
        layers = int(count) // (2 if attrs["direction"] == "bidirectional" else 1)
        self.network = network = Network.of(b, layers, units, width)
        leading = (network.count, batch) if self.time_major else (batch, network.count)
        for state, size in zip(self.given, (network.projection or units, units)):
            require_shape(state.shape, (*leading, size), "a state")
        if lengths is not None:
            require_shape(lengths.shape, [batch], "sequence_lengths")
            fits = b.all((lengths >= 0) & (lengths <= steps))
            b.check(fits, "a length is negative, or longer than the sequence")
        self.layers = network.stack(b.widen(params), lengths)
        self.initial = self.states(self.given)

    def sequence(self, x: Value) -> Value:
        """There and, as it is its own inverse, back."""
        x = self.b.widen(require_rank(x, 3, "a sequence"))
        return x if self.time_major else self.b.transpose(x, (1, 0, 2))

    def states(self, tensors: Sequence[Value]) -> list[State]:
        """TensorFlow hands cuDNN a batch-major state as it lies, so it is not transposed."""
        b, leading = self.b, (self.network.count, self.x.shape[1])
        for tensor, like in zip(tensors, self.given):
            require_shape(tensor.shape, like.shape, "a state")
        stacks = [
            b.reshape(b.widen(s), (*leading, s.shape[2])) for s, _ in zip(tensors, self.given)
        ]
        return [[stack[index] for stack in stacks] for index in range(leading[0])]

    def tensors(self, states: Sequence[State]) -> list[Value]:
        """The inverse of `states`. Only an LSTM's cell state is more than a scalar."""
        b = self.b
        found = [b.reshape(b.stack(s), like.shape) for s, like in zip(zip(*states), self.given)]
        return [*found, b.const(0, self.x.dtype)][:2]

    def masks_shape(self) -> Shape:
        """Dropout's factors, for the input of each layer but the first."""
        width = self.network.directions * self.given[0].shape[2]
        return self.network.layers - 1, *self.x.shape[:2], width

    def forward(self, masks: Value | None) -> tuple[list[Value], list[State]]:
        """Each layer's input and then the output; and the last states."""
        sequences, last, directions = [self.x], list[State](), self.network.directions
        for depth in range(self.network.layers):
            if depth and masks is not None:
                sequences[-1] = sequences[-1] * masks[depth - 1]
            both = range(depth * directions, (depth + 1) * directions)
            results = [self.layers[i].run(sequences[-1], self.initial[i]) for i in both]
            sequences.append(self.b.concat([y for y, _ in results], 2))
            last += (state for _, state in results)
        return sequences, last

    def narrowed(self, results: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(self.b.convert(x, self.dtype) for x in results)


def _check_dropout(*, dropout: float) -> None:
    if not 0 <= dropout <= 1:
        raise InvalidArgumentError(f"dropout must be from 0 to 1, not {dropout}")


def _scaled(b: OpBuilder, kept: Value, dropout: float) -> Value:
    return b.widen(kept) * (1 / (1 - dropout) if dropout < 1 else 0)


@lowering("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3", validate=_check_dropout)
def run_network(
    b: OpBuilder, *inputs: Value, dropout: float, seed: int, seed2: int, is_training: bool
) -> tuple[Value, ...]:
    """The reserve space says what dropout kept, which is all that the gradient cannot work out."""
    run = _Run(b, inputs[:4], inputs[4] if len(inputs) > 4 else None)
    masks, reserve = None, b.zeros([0], run.dtype)
    if is_training and dropout and run.network.layers > 1:
        shape = run.masks_shape()
        stream = philox.reserve(b, seed, seed2, sizes.product(shape))
        kept = b.convert(distributions.uniform(stream, shape, run.x.dtype) >= dropout, run.dtype)
        masks, reserve = _scaled(b, kept, dropout), _joined(b, [kept])
    sequences, last = run.forward(masks)
    results = run.narrowed([run.sequence(sequences[-1]), *run.tensors(last)])
    return *results, reserve, b.zeros([0], INT8)


@lowering("CudnnRNNBackprop", "CudnnRNNBackpropV2", "CudnnRNNBackpropV3", validate=_check_dropout)
def network_gradients(b: OpBuilder, *inputs: Value, dropout: float) -> tuple[Value, ...]:
    has_lengths = b.node_op.endswith("V3")
    run = _Run(b, inputs[:4], inputs[4] if has_lengths else None)
    d_output, d_h, d_c, reserve = inputs[7 + has_lengths : 11 + has_lengths]
    masks, directions = None, run.network.directions
    if dropout and run.network.layers > 1:
        masks = _scaled(b, b.reshape(reserve, run.masks_shape()), dropout)
    sequences, d_y, d_states = run.forward(masks)[0], run.sequence(d_output), run.states([d_h, d_c])
    require_shape(d_y.shape, sequences[-1].shape, "output_backprop")
    d_weights, width = [layer.weights for layer in run.layers], d_y.shape[2] // directions
    for depth in reversed(range(run.network.layers)):
        d_inputs = []
        for direction in range(directions):
            i, share = (
                depth * directions + direction,
                b.slice_axis(d_y, 2, direction * width, width),
            )
            found = run.layers[i].gradients(sequences[depth], run.initial[i], share, d_states[i])
            d_x, d_states[i], d_weights[i] = found
            d_inputs.append(d_x)
        d_y = sum(d_inputs[1:], d_inputs[0])
        d_y = d_y * masks[depth - 1] if depth and masks is not None else d_y
    parts = [x for each in d_weights for x in each[:3]] + [
        x for each in d_weights for x in each[3:]
    ]
    return run.narrowed([run.sequence(d_y), *run.tensors(d_states), _joined(b, parts)])
