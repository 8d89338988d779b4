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

_NO_OUTPUTS = PLACEHOLDERS | {"Const", "PlaceholderWithDefault", "Variable", "VariableV2"}
_HOUSEKEEPING = ("Assign", "Save", "Restore", "Apply", "Summary", "IsVariableInit", "VarIsInit")


def chosen_signature(
    model: Model, name: str | None, fed: Sequence[str], outputs: Sequence[str] | None
) -> tuple[str, SignatureDef]:
    """A call with no values yet. `fed` names tensors that are to be inputs."""
    name, declared = declared_signature(model, name, outputs)
    graph = model._file.graph
    wanted, infos = chosen_outputs(model, declared, outputs), dict(declared.inputs)
    keys = [input_key(label, infos, graph) for label in fed]
    infos |= {key: tensor_info(graph, key) for key in keys if key not in infos}
    if fed or outputs or not model._file.signatures:
        infos = needed_inputs(graph, infos, ports_of(*wanted.values()), keys)
    return name, SignatureDef(infos, wanted)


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
    model: Model, name: str | None, outputs: Sequence[str] | None
) -> tuple[str, SignatureDef]:
    signatures = model._source.signatures
    if name is None and not signatures:
        return "graph", SignatureDef({}, {}) if outputs else implied_signature(model._file)
    if name is None and len(signatures) == 1:
        [name] = signatures
    if name is None and DEFAULT_SIGNATURE not in signatures:
        if outputs:
            return "graph", SignatureDef({}, {})
        raise InvalidArgumentError(f"choose one with --signature: the model has {list(signatures)}")
    name = DEFAULT_SIGNATURE if name is None else name
    if name not in signatures:
        raise NotFoundError(f"the model has no signature {name!r}; it has {list(signatures)}")
    return name, signatures[name]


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
    label, equals, text = argument.rpartition("=")
    words = text.strip("[]() ").replace(",", " ").split()
    are_sizes = all(word.isdecimal() or (word == "?" and "?" in example) for word in words)
    if not are_sizes or not (equals or len(keys) == 1):
        raise InvalidArgumentError(f"--shape takes NAME={example} (or NAME= ), not {argument!r}")
    sizes = tuple(None if word == "?" else int(word) for word in words)
    return label if equals else next(iter(keys)), sizes
