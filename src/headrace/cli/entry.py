"""Which call of a model a command makes, and with what inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from headrace import dtypes
from headrace.cli import random_inputs, tensor_files
from headrace.cli.options import comma_separated, gathered
from headrace.errors import InvalidArgumentError, NotFoundError
from headrace.formats.header import SignatureDef, TensorInfo
from headrace.graph.model import PLACEHOLDERS, Function, Graph, Port
from headrace.graph.traversal import parse_port, predecessors, reachable_nodes
from headrace.model import DEFAULT_SIGNATURE, Model
from headrace.optimize.editing import port_dtype
from headrace.optimize.prune import extract
from headrace.runtime.feeds import Feed, describe
from headrace.signature import Signature, ports_of, split

if TYPE_CHECKING:
    from headrace.formats.model_file import ModelFile


_NO_OUTPUTS = PLACEHOLDERS | {"Const", "PlaceholderWithDefault", "Variable", "VariableV2"}
_HOUSEKEEPING = ("Assign", "Save", "Restore", "Apply", "Summary", "IsVariableInit", "VarIsInit")


@dataclass(frozen=True)
class Request:
    signature: str | None = None
    outputs: Sequence[str] | None = None
    inputs: Sequence[str] = ()
    random: bool = False
    shapes: Sequence[str] = ()
    seed: int = 0


request_options = gathered(
    "request",
    Request,
    click.option("--signature", metavar="NAME", help="By default serving_default or the only one."),
    click.option(
        "--outputs", metavar="A,B", callback=comma_separated, help="Outputs or tensors, by name."
    ),
    click.option(
        "--input",
        "-i",
        "inputs",
        metavar="[NAME=]FILE",
        multiple=True,
        help="A .npy, .npz or JSON file; - is JSON on standard input.",
    ),
    click.option("--random", is_flag=True, help="Make up the inputs that are not given."),
    click.option(
        "--shape", "shapes", metavar="NAME=1,2", multiple=True, help="A random input's shape."
    ),
    click.option("--seed", type=click.IntRange(0), default=0, help="For the random inputs."),
)


@dataclass(frozen=True)
class Entry:
    """A call that is ready to be made. Tensors that are named one by one get a signature too."""

    signature: Signature
    inputs: dict[str, Any]
    model: Model

    @property
    def function(self) -> Function:
        """The nodes that the call needs."""
        return _extract(self.model, self.signature.inputs, self.signature.outputs)

    def __call__(self) -> dict[str, Any]:
        return self.signature(**self.inputs)

    def feeds(self) -> dict[Port, Any]:
        return {
            port: part
            for key, info in self.signature.inputs.items()
            for port, part in zip(ports_of(info), split(key, info, self.inputs[key]))
        }


def prepare(model: Model, request: Request, *, is_random_by_default: bool = True) -> Entry:
    # A signature whose inputs are given needs no graph, which a warm start has not parsed.
    is_loose = bool(request.outputs) or not model.signatures
    documents = [tensor_files.read(argument) for argument in request.inputs]
    asked = (each.signature for each in documents if each.signature)
    name, declared = _declared(model, request.signature or next(asked, None), request.outputs)
    outputs = _outputs(model, declared, request.outputs)
    infos = dict(declared.inputs)
    fetches = [port for info in outputs.values() for port in ports_of(info)]
    if is_loose:
        infos = _needed(model._file.graph, infos, fetches)

    given: dict[str, Any] = {}
    for document in documents:
        for label, value in document.named(infos).items():
            key = _key(label, declared.inputs | infos, model._file.graph if is_loose else None)
            if key in given:
                raise InvalidArgumentError(f"input {key!r} is given twice")
            infos.setdefault(key, declared.inputs.get(key) or tensor_info(model._file.graph, key))
            given[key] = tensor_files.as_input(key, infos[key], value)
    if is_loose:  # a fed tensor may stand in for placeholders
        infos = _needed(model._file.graph, infos, fetches, fed=given)

    given = {key: x for key, x in declared.defaults.items() if key in infos} | given
    shapes = _shapes(request.shapes, infos, given)
    if missing := [key for key in infos if key not in given]:
        if not (request.random or shapes or (is_random_by_default and not documents)):
            listed = ", ".join(f"{key!r} ({describe_info(infos[key])})" for key in missing)
            raise InvalidArgumentError(f"no value for {listed}; use --input or --random")
        reached = reachable_nodes(_extract(model, infos, outputs), model._file.graph.library)
        ops = {node.op for _, node in reached}
        given |= random_inputs.make(infos, given, shapes, request.seed, ops)
    signature = Signature(model._session, name, SignatureDef(infos, outputs))
    return Entry(signature, {key: given[key] for key in infos}, model)


def _extract(model: Model, *ends: Mapping[str, TensorInfo]) -> Function:
    feeds, fetches = ([port for info in each.values() for port in ports_of(info)] for each in ends)
    return extract(model._file.graph, feeds, fetches, ())


def chosen_signature(
    model: Model, name: str | None, fed: Sequence[str], outputs: Sequence[str] | None
) -> tuple[str, SignatureDef]:
    """A call with no values yet. `fed` names tensors that are to be inputs."""
    name, declared = _declared(model, name, outputs)
    graph = model._file.graph
    wanted, infos = _outputs(model, declared, outputs), dict(declared.inputs)
    keys = [_key(label, infos, graph) for label in fed]
    infos |= {key: tensor_info(graph, key) for key in keys if key not in infos}
    if fed or outputs or not model._file.signatures:
        infos = _needed(graph, infos, [p for info in wanted.values() for p in ports_of(info)], keys)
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


def _declared(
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


def _outputs(
    model: Model, declared: SignatureDef, names: Sequence[str] | None
) -> dict[str, TensorInfo]:
    if names:
        graph = model._file.graph
        return {name: declared.outputs.get(name) or tensor_info(graph, name) for name in names}
    if not declared.outputs:
        raise InvalidArgumentError("there are no outputs to compute; name some with --outputs")
    return declared.outputs


def _needed(
    graph: Graph, infos: Mapping[str, TensorInfo], fetches: list[Port], fed: Iterable[str] = ()
) -> dict[str, TensorInfo]:
    """Those of `infos` that are fed or that the fetches depend on, and any other placeholder."""
    kept = {key: infos[key] for key in fed}
    ports = [port for info in kept.values() for port in ports_of(info)]
    function = extract(graph, ports, fetches, ())
    reached = function.nodes.keys() - set(function.arguments)
    kept |= {k: info for k, info in infos.items() if any(p.node in reached for p in ports_of(info))}
    reached -= {port.node for info in kept.values() for port in ports_of(info)}
    others = sorted(name for name in reached if graph.nodes[name].op in PLACEHOLDERS)
    return kept | {name: tensor_info(graph, name) for name in others}


def _key(label: str, infos: Mapping[str, TensorInfo], graph: Graph | None) -> str:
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


def _shapes(
    arguments: Sequence[str], infos: dict[str, TensorInfo], given: Mapping[str, Any]
) -> dict[str, TensorInfo]:
    shaped = {}
    for argument in arguments:
        label, equals, text = argument.rpartition("=")
        sizes = text.strip("[]() ").replace(",", " ").split()
        if not all(size.isdecimal() for size in sizes) or not (equals or len(infos) == 1):
            raise InvalidArgumentError(f"--shape takes NAME=1,2 (or NAME= ), not {argument!r}")
        key = _key(label, infos, None) if equals else next(iter(infos))
        if key in given:
            raise InvalidArgumentError(f"--shape is for random inputs, but {key!r} has a value")
        shaped[key] = replace(infos[key], shape=tuple(map(int, sizes)))
    return shaped
