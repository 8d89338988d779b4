"""The functions that ops take: a loop's body, a reduction's step, a sort's comparison."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.graph.model import FunctionRef, Port
from headrace.ir import primitives, sizes
from headrace.ir.core import NotCompilable, Value
from headrace.ops.builder import OpBuilder
from headrace.ops.linalg.matrices import repeat
from headrace.ops.xla.rules import require


class Tracer(OpBuilder):
    """Builds a function of scalars apart from the program, so that it can be looked at."""

    def __init__(self, outer: OpBuilder) -> None:
        super().__init__(outer.context, eager=False)
        self.captured: dict[Value, Value] = {}
        """The parameter that stands for each value from outside."""
        self._is_calling = False

    def call(self, function: FunctionRef, arguments: Sequence[Any]) -> list[Any]:
        schedule = self.context.host.schedule(function)
        body = schedule.function
        if self._is_calling or not all(x.is_pure and x.has_lowering for x in schedule.steps):
            raise NotCompilable("it does more than arithmetic")
        require(len(arguments) == len(body.arguments), f"{body.name!r} takes other arguments")
        values = {Port(name): x for name, x in zip(body.arguments, arguments)}
        self._is_calling = True
        for step in schedule.steps:
            outputs = step.lower(self, [values[port] for port in step.node.inputs])
            values.update((Port(step.node.name, i), x) for i, x in enumerate(outputs))
        self._is_calling = False
        return [values[port] for port in body.results]


def visible(b: OpBuilder, item: Any) -> Any:
    """An item from around a region, as the region's builder knows it."""
    if not (isinstance(b, Tracer) and isinstance(item, Value)) or item.builder is b:
        return item
    if item.constant is not None:
        return b.constant(item.constant)
    if item.shape:
        raise NotCompilable("it reads a tensor")
    if item not in b.captured:
        b.captured[item] = b.parameter(item.dtype, ())
    return b.captured[item]


class Trace:
    """Elementwise primitives only. Its builder shares equal values, so to see whether a value is
    some formula, build that formula and compare the two with `is`."""

    def __init__(self, b: Tracer, parameters: list[Value], results: list[Value]) -> None:
        self.b, self.parameters, self.results = b, parameters, results
        self.instructions = list(b.finish(results).body.instructions)

    def replay(self, b: OpBuilder, arguments: Sequence[Value]) -> dict[Value, Value]:
        """Each of its values, for arguments of any one shape."""
        new = dict(zip(self.parameters, arguments))
        new.update((inner, visible(b, outer)) for outer, inner in self.b.captured.items())
        for step in self.instructions:
            if step.op == "constant":
                new[step.results[0]] = b.constant(step.attrs["value"])
            else:
                operands = b.broadcast(*(new[x] for x in step.operands))
                new[step.results[0]] = b.emit(step.op, operands, **step.attrs)
        return new

    def kind(self, position: int) -> str | None:
        """How a result combines its own two arguments, if `reduce` and `scatter` know that way."""
        x, y = self.parameters[position], self.parameters[position + len(self.results)]
        if self.results[position] is y:
            return "set"
        kinds = ["add"] if dtypes.is_complex(x.dtype) else ["add", "mul", "max", "min"]
        for kind in ["or", "and"] if x.dtype == dtypes.BOOL else kinds:
            formulas = self.b.elementwise(kind, x, y), self.b.elementwise(kind, y, x)
            if any(self.results[position] is formula for formula in formulas):
                return {"or": "max", "and": "min"}.get(kind, kind)
        return None


class Computation:
    def __init__(
        self,
        function: Callable[[OpBuilder, Sequence[Any]], list[Any]],
        unchanged: Collection[int] = (),
    ) -> None:
        self.call = function
        self.unchanged = unchanged
        """The positions at which it returns its own argument."""

    @staticmethod
    def of_function(function: FunctionRef) -> Computation:
        return Computation(lambda b, arguments: b.call(function, arguments))

    def on_scalars(
        self, b: OpBuilder, arguments: Sequence[Value], results: Sequence[DType]
    ) -> ScalarFunction:
        """As a function of the elements of `arguments`, which gives these types."""
        return ScalarFunction(b, self, [x.dtype for x in arguments], list(results))


class ScalarFunction:
    def __init__(
        self, b: OpBuilder, computation: Computation, takes: list[DType], gives: list[DType]
    ) -> None:
        self._computation, self._gives = computation, gives
        self.trace: Trace | None = None
        """None unless it can run on whole tensors."""
        tracer = Tracer(b)
        parameters = [tracer.parameter(dtype, ()) for dtype in takes]
        try:
            trace = Trace(tracer, parameters, self._call(tracer, parameters))
        except NotCompilable:
            return
        if all(
            (x.op == "constant" or x.op in primitives.ELEMENTWISE) and not x.results[0].shape
            for x in trace.instructions
        ):
            self.trace = trace

    def _call(self, b: OpBuilder, scalars: Sequence[Value]) -> list[Value]:
        results = self._computation.call(b, scalars)
        found = [x.dtype for x in results if isinstance(x, Value) and not x.shape]
        if found != self._gives or len(found) < len(results):
            wanted = ", ".join(map(dtypes.name, self._gives))
            raise InvalidArgumentError(f"its function must give scalars of {wanted}, not {results}")
        return results

    def kinds(self) -> list[str] | None:
        """The `Trace.kind` of every result, if each has one."""
        found = [self.trace and self.trace.kind(i) for i in range(len(self._gives))]
        return [kind for kind in found if kind] if all(found) else None

    def __call__(self, b: OpBuilder, *arguments: Value) -> list[Value]:
        """On each element of tensors that broadcast."""
        tensors = b.broadcast(*arguments)
        shape = tensors[0].shape
        if self.trace:
            new = self.trace.replay(b, tensors)
            return [b.broadcast_to(new[x], shape) for x in self.trace.results]
        count = sizes.product(shape)
        flat = [b.reshape(x, [count]) for x in tensors]

        def step(i: Value, *outputs: Value) -> list[Value]:
            results = self._call(b, [b.gather(x, i) for x in flat])
            return [b.dynamic_update_slice(y, x[None], [i]) for x, y in zip(results, outputs)]

        outputs = repeat(b, count, step, *(b.zeros([count], dtype) for dtype in self._gives))
        return [b.reshape(x, shape) for x in outputs]


def only(regions: Sequence[Computation]) -> Computation:
    require(len(regions) == 1, f"it takes one function, not {len(regions)}")
    return regions[0]
