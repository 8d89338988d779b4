"""Which tensors of a model a command feeds and fetches."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from headrace import dtypes
from headrace.errors import InvalidArgumentError, NotFoundError
from headrace.formats.saved_model.header import SignatureDef, TensorInfo
from headrace.graph.model import PLACEHOLDERS, Graph, Port
from headrace.graph.passes.editing import port_dtype
from headrace.graph.passes.prune import extract
from headrace.graph.traversal import ancestors, parse_port, predecessors
from headrace.model import DEFAULT_SIGNATURE, Model
from headrace.runtime.feeds import Feed, describe
from headrace.signature import ports_of

if TYPE_CHECKING:
    from headrace.formats.saved_model.model_file import ModelFile
    from headrace.invocation.input_files import Document

GRAPH = "graph"
"""The name of a call that is neither a signature nor a function."""

_NO_OUTPUTS = PLACEHOLDERS | {"Const", "PlaceholderWithDefault", "Variable", "VariableV2"}
_HOUSEKEEPING = ("Assign", "Save", "Restore", "Apply", "Summary", "IsVariableInit", "VarIsInit")


def chosen_signature(
    model: Model,
    name: str | None,
    fed: Sequence[str],
    outputs: Sequence[str] | None,
    documents: Sequence[Document] = (),
    shapes: Sequence[str] = (),
) -> tuple[str, SignatureDef]:
    """A call with no values yet. `fed` names tensors that are to be inputs."""
    name, declared = declared_signature(model, name, outputs, documents, shapes)
    graph = model._file.graph
    wanted, infos = chosen_outputs(model, declared, outputs), dict(declared.inputs)
    keys = [input_key(label, infos, graph) for label in fed]
    infos |= {key: tensor_info(graph, key) for key in keys if key not in infos}
    if fed or outputs or (name == GRAPH and not model.signatures):
        infos = needed_inputs(graph, infos, ports_of(*wanted.values()), keys)
    defaults = {key: value for key, value in declared.defaults.items() if key in infos}
    return name, SignatureDef(infos, wanted, defaults, declared.constants)


def describe_info(info: TensorInfo) -> str:
    kind = f"{info.kind} " if info.components else ""
    return kind + describe(info.dtype, info.shape)


def tensor_info(graph: Graph, name: str) -> TensorInfo:
    port = parse_port(name)
    extract(graph, [port], [port], ())  # refuses an unknown name, and suggests others
    feed = Feed.of(graph, port, name)
    return TensorInfo(str(port), feed.dtype, feed.shape)


def implied_signature(file: ModelFile) -> SignatureDef:
    """For a graph that has none: its placeholders, and the tensors that nothing uses."""
    nodes = file.graph.nodes
    used = {name for node in nodes.values() for name in predecessors(node)}
    inputs = [name for name, node in nodes.items() if node.op in PLACEHOLDERS]
    outputs = [name for name in nodes if name not in used and _may_be_output(file.graph, name)]
    if not outputs:
        ancestors(nodes, nodes)  # says so if a cycle is the reason
    fed, fetched = ({n: tensor_info(file.graph, n) for n in names} for names in (inputs, outputs))
    return SignatureDef(fed, fetched)


def _may_be_output(graph: Graph, name: str) -> bool:
    node = graph.nodes[name]
    definition = graph.library.find_op(node.op)
    if definition and not any(arg.count(node.attrs) for arg in definition.outputs):
        return False
    if node.op == "Identity" and node.inputs and not node.controls:  # a variable's unused "read"
        node = graph.nodes[node.inputs[0].node]
        if node.op in PLACEHOLDERS:
            return True
    is_housekeeping = any(word in node.op for word in _HOUSEKEEPING) or name.startswith("save/")
    is_resource = port_dtype(graph.nodes, Port(name)) == dtypes.RESOURCE
    is_bare_read = node.op == "ReadVariableOp" and not node.controls
    return not (node.op in _NO_OUTPUTS or is_housekeeping or is_resource or is_bare_read)


def declared_signature(
    model: Model,
    name: str | None,
    outputs: Sequence[str] | None,
    documents: Sequence[Document] = (),
    shapes: Sequence[str] = (),
) -> tuple[str, SignatureDef]:
    """`documents` and `shapes` choose among the traces of a function."""
    signatures = model._source.signatures
    if name is None and len(signatures) == 1:
        [name] = signatures
    if name is None and DEFAULT_SIGNATURE in signatures:
        name = DEFAULT_SIGNATURE
    if name in signatures:
        return name, signatures[name]
    if name is None and signatures:
        if outputs:
            return GRAPH, SignatureDef({}, {})
        raise InvalidArgumentError(f"choose one with --signature: the model has {list(signatures)}")

    from headrace.invocation.functions import default_function, function_signature

    asked = {key: sizes for key, sizes in map(_parsed_shape, shapes) if sizes is not None}
    functions = model._source.functions
    path = default_function(functions) if name is None else name
    # With no name, the outputs may as well be tensors of the graph.
    is_graph = name is None and outputs and _are_tensors(model._file.graph, outputs)
    if path and not is_graph and (found := function_signature(model, path, documents, asked)):
        return path, found
    have = f"the functions {model.functions._offer(name or '')}" if functions.listed else ""
    if name is not None:
        listed = " and ".join(filter(None, [str(list(signatures) or ""), have])) or "none"
        raise NotFoundError(f"the model has no signature {name!r}; it has {listed}")
    if outputs:
        return GRAPH, SignatureDef({}, {})
    if have:
        raise InvalidArgumentError(f"choose one with --signature: the model has {have}")
    if model._file.has_objects:
        raise InvalidArgumentError("the model was saved with no signature and no tf.function")
    return GRAPH, implied_signature(model._file)


def _are_tensors(graph: Graph, names: Iterable[str]) -> bool:
    return all(parse_port(name).node in graph.nodes for name in names)


def chosen_outputs(
    model: Model, declared: SignatureDef, names: Sequence[str] | None
) -> dict[str, TensorInfo]:
    if names:
        graph = model._file.graph
        return {name: declared.outputs.get(name) or tensor_info(graph, name) for name in names}
    if not declared.outputs:
        raise InvalidArgumentError("there are no outputs to compute; name some with --outputs")
    return declared.outputs


def needed_inputs(
    graph: Graph, infos: Mapping[str, TensorInfo], fetches: list[Port], fed: Iterable[str] = ()
) -> dict[str, TensorInfo]:
    """Those of `infos` that are fed or that the fetches depend on, and any other placeholder."""
    kept = {key: infos[key] for key in fed}
    ports = ports_of(*kept.values())
    function = extract(graph, ports, fetches, ())
    reached = function.nodes.keys() - set(function.arguments)
    kept |= {k: info for k, info in infos.items() if any(p.node in reached for p in ports_of(info))}
    reached -= {port.node for port in ports_of(*kept.values())}
    others = sorted(name for name in reached if graph.nodes[name].op in PLACEHOLDERS)
    return kept | {name: tensor_info(graph, name) for name in others}


def input_key(label: str, infos: Mapping[str, TensorInfo], graph: Graph | None) -> str:
    """An input goes by its key or by its tensor's name. With a `graph`, any tensor may be fed."""
    if label in infos:
        return label
    for key, info in infos.items():
        if info.name and parse_port(info.name) == parse_port(label):
            return key
    if graph and parse_port(label).node in graph.nodes:
        return label
    listed = ", ".join(f"{key}: {describe_info(info)}" for key, info in infos.items())
    raise InvalidArgumentError(f"there is no input {label!r}; the call takes {listed or 'none'}")


def shape_option(
    argument: str, keys: Collection[str], example: str
) -> tuple[str, tuple[int | None, ...]]:
    """The input that `--shape` names, and its sizes. `?` is allowed only if `example` has one."""
    label, sizes = _parsed_shape(argument)
    if sizes is None or (None in sizes and "?" not in example) or (not label and len(keys) != 1):
        raise InvalidArgumentError(f"--shape takes NAME={example} (or NAME= ), not {argument!r}")
    return label or next(iter(keys)), sizes


def _parsed_shape(argument: str) -> tuple[str, tuple[int | None, ...] | None]:
    label, _, text = argument.rpartition("=")
    words = text.strip("[]() ").replace(",", " ").split()
    if not all(word.isdecimal() or word == "?" for word in words):
        return label, None
    return label, tuple(None if word == "?" else int(word) for word in words)
