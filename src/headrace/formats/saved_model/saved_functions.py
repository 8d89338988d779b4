"""Find the traced functions among a TF2 model's objects, and describe each trace as a signature."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from inspect import Parameter
from typing import Any

from headrace import dtypes
from headrace.errors import MODEL_ERRORS, DataLossError
from headrace.formats.saved_model.header import SignatureDef, TensorInfo
from headrace.formats.saved_model.structures import decode_spec, decode_structure
from headrace.formats.saved_model.traces import (
    Leaf,
    Place,
    SavedFunction,
    SavedFunctions,
    Trace,
    bind,
    filled,
    leaves,
    parameter_name,
)
from headrace.formats.schema import Message
from headrace.graph.model import Library
from headrace.graph.passes.editing import UniqueNames

DONE = "done"
"""The output that a signature gets for a trace that gives no tensor."""

MAX_PATH_LENGTH = 1024
_UNREADABLE: tuple[type[Exception], ...] = (*MODEL_ERRORS, AttributeError, TypeError, ValueError)
_OF_THE_LOADER = "_create_resource", "_initialize", "_destroy_resource"
_OF_THE_SAVER = "_self_saveable_object_factories"


def decode_functions(objects: Message, library: Library) -> SavedFunctions:
    decode = functools.cache(_Decoder(objects, library).function)
    functions, aliases = walk(objects)
    return SavedFunctions({path: decode(number) for path, number in functions.items()}, aliases)


def walk(objects: Message) -> tuple[dict[str, int], dict[str, str]]:
    """The number of each function's object by path, and the aliases of other objects' paths."""
    functions, aliases, paths = {}, {}, {0: ""}
    pending = [0] if objects.nodes else []
    for parent in pending:
        own = objects.nodes[parent]
        hidden = _OF_THE_LOADER if own.HasField("resource") else () if parent else ("signatures",)
        for child in own.children:
            name, number = child.local_name, child.node_id
            path = f"{paths[parent]}.{name}" if parent else name
            is_there = 0 <= number < len(objects.nodes) and len(path) <= MAX_PATH_LENGTH
            if name in hidden or name == _OF_THE_SAVER or not is_there:
                continue
            found = objects.nodes[number]
            if found.HasField("function") or found.HasField("bare_concrete_function"):
                functions[path] = number
            elif number in paths:
                aliases[path] = paths[number]
            elif found.children:
                paths[number] = path
                pending.append(number)
    return functions, aliases


def trace_names(function: Message) -> list[str]:
    if function.HasField("function"):
        return list(function.function.concrete_functions)
    return [function.bare_concrete_function.concrete_function_name]


class _Decoder:
    def __init__(self, objects: Message, library: Library) -> None:
        self._objects, self._library = objects, library
        self._traces: dict[str, Trace] = {}

    def function(self, number: int) -> SavedFunction:
        """One odd function must not hide the others, nor one odd trace."""
        saved = self._objects.nodes[number]
        is_bare = not saved.HasField("function")
        own = saved.bare_concrete_function if is_bare else saved.function
        keywords = own.argument_keywords if is_bare and not own.HasField("function_spec") else None
        parameters, traces = inspect.Signature(), []
        problems = ["it was saved before it had been traced"]
        try:
            parameters = _parameters(own.function_spec) if keywords is None else _flat(keywords)
        except _UNREADABLE as problem:
            return SavedFunction(parameters, (), f"its parameters cannot be read: {problem}")
        for name in trace_names(saved):
            try:
                if name not in self._traces:
                    self._traces[name] = self._trace(name, parameters, keywords is not None)
                if self._traces[name].arguments.keys() == parameters.parameters.keys():
                    traces.append(self._traces[name])
            except _UNREADABLE as problem:
                problems.append(f"its trace cannot be read: {problem}")
        if is_bare and traces:
            parameters = _with_constants_as_defaults(parameters, traces[0].arguments)
        return SavedFunction(parameters, tuple(traces), None if traces else problems[-1])

    def _trace(self, name: str, parameters: inspect.Signature, is_flat: bool) -> Trace:
        definition = self._library.find_op(name) if name in self._library else None
        if definition is None or name not in self._objects.concrete_functions:
            raise DataLossError(f"the graph has no function named {name!r}")
        saved, node = self._objects.concrete_functions[name], f"traced_call_{len(self._traces)}"
        types = definition.input_dtypes({})
        own = types[: max(len(types) - len(saved.bound_inputs), 0)]
        fed = _Leaves(TensorInfo(f"{node}/input_{i}:0", x, None) for i, x in enumerate(own))
        given = decode_structure(saved.canonicalized_input_signature, fed.add)
        if is_flat:
            given = fed.flat(), {}
        arguments = bind(parameters, *given)
        if next(fed.tensors, None):
            raise DataLossError("its graph has more arguments than its description")
        results = enumerate(definition.output_dtypes({}))
        fetched = _Leaves(TensorInfo(f"{node}:{i}", x, None) for i, x in results)
        result = decode_structure(saved.output_signature, fetched.add)
        arguments, inputs = fed.named(arguments, _input_places(arguments, parameters))
        result, outputs = fetched.named(result, _output_places(result))
        outputs = outputs or {DONE: TensorInfo(f"{node}/{DONE}:0", dtypes.BOOL, ())}
        constants = tuple(key for key, value in arguments.items() if not _places(value))
        return Trace(name, node, arguments, result, SignatureDef(inputs, outputs, {}, constants))


class _Leaves:
    """The tensors of a structure. They go by number until the whole of it is known."""

    def __init__(self, tensors: Iterator[TensorInfo]) -> None:
        self.tensors = tensors
        self._infos: dict[Leaf, TensorInfo] = {}

    def add(self, spec: Message) -> Leaf:
        return self._added(decode_spec(spec, self.tensors))

    def _added(self, info: TensorInfo) -> Leaf:
        self._infos[leaf := Leaf(str(len(self._infos)))] = info
        return leaf

    def flat(self) -> list[Leaf]:
        """A leaf for each of the graph's own arguments, described or not."""
        parts = [x for info in self._infos.values() for x in info.components or (info,)]
        self._infos = {}
        return [*map(self._added, (*parts, *self.tensors))]

    def named(
        self, structure: Any, places: Mapping[Leaf, Place]
    ) -> tuple[Any, dict[str, TensorInfo]]:
        names = UniqueNames()
        keys = {leaf: names.claim("/".join(map(str, places[leaf]))) for leaf in self._infos}
        infos = {keys[leaf]: info for leaf, info in self._infos.items()}
        return filled(structure, lambda leaf: Leaf(keys[leaf])), infos


def _places(structure: Any) -> dict[Leaf, Place]:
    return {leaf: place for place, leaf in leaves(structure) if isinstance(leaf, Leaf)}


def _input_places(arguments: dict[str, Any], parameters: inspect.Signature) -> dict[Leaf, Place]:
    """The keys of `**kwargs` stand alone, and so do those of the only argument with tensors."""
    places = _places(arguments)
    owners = {place[0] for place in places.values()}
    for leaf, (owner, *rest) in places.items():
        is_keyword = parameters.parameters[str(owner)].kind == Parameter.VAR_KEYWORD
        if rest and isinstance(rest[0], str) and (is_keyword or len(owners) == 1):
            places[leaf] = tuple(rest)
    return places


def _output_places(result: Any) -> dict[Leaf, Place]:
    """As TensorFlow names a signature's outputs."""
    places = _places(result)
    for leaf, place in places.items():
        first, *rest = place or (0,)
        places[leaf] = first if isinstance(first, str) else f"output_{first}", *rest
    return places


def _parameters(spec: Message) -> inspect.Signature:
    full = decode_structure(spec.fullargspec)
    names = list(full.args)
    defaults = dict(zip(reversed(names), reversed(full.defaults or ())))
    defaults |= full.kwonlydefaults or {}
    kinds = {
        Parameter.POSITIONAL_OR_KEYWORD: names[spec.is_method or names[:1] == ["self"] :],
        Parameter.VAR_POSITIONAL: [full.varargs] if full.varargs else [],
        Parameter.KEYWORD_ONLY: full.kwonlyargs or [],
        Parameter.VAR_KEYWORD: [full.varkw] if full.varkw else [],
    }
    return inspect.Signature(
        [
            Parameter(parameter_name(name), kind, default=defaults.get(name, Parameter.empty))
            for kind, those in kinds.items()
            for name in those
        ]
    )


def _flat(keywords: Iterable[str]) -> inspect.Signature:
    kind = Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([Parameter(parameter_name(name), kind) for name in keywords])


def _with_constants_as_defaults(
    parameters: inspect.Signature, arguments: Mapping[str, Any]
) -> inspect.Signature:
    """A function that was saved as one trace need not be given its constants again."""
    changed, is_trailing = [], True
    for each in reversed([*parameters.parameters.values()]):
        is_constant = not _places(arguments[each.name])
        is_last = each.kind == Parameter.POSITIONAL_OR_KEYWORD and is_trailing
        if is_constant and (is_last or each.kind == Parameter.KEYWORD_ONLY):
            changed.append(each.replace(default=arguments[each.name]))
        else:
            changed.append(each)
            is_trailing &= each.kind != Parameter.POSITIONAL_OR_KEYWORD
    return parameters.replace(parameters=changed[::-1])
