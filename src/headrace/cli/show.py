"""`headrace show`. It reads the model and runs none of it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from headrace import dtypes
from headrace.cli.options import json_option, model_to_read
from headrace.cli.output import byte_size, counted, say, say_json, say_table
from headrace.errors import Error
from headrace.formats.saved_model.model_file import ModelFile, SignatureDef, TensorInfo
from headrace.formats.saved_model.traces import Trace
from headrace.graph.expansion import require_modest_expansion
from headrace.graph.model import ARGUMENT, Function, Node
from headrace.graph.passes.prune import extract
from headrace.graph.traversal import parse_port, reachable_nodes
from headrace.invocation.signatures import describe_info, implied_signature
from headrace.invocation.source import Source
from headrace.runtime.support import unsupported_nodes
from headrace.signature import ports_of
from headrace.traced.describing import describe_trace

_MAX_FUNCTIONS = 24


@click.command("show")
@model_to_read
@click.option("--all-functions", "is_all", is_flag=True, help="List those of every layer too.")
@json_option
def command(source: Source, is_all: bool, as_json: bool) -> None:
    file = source.read()
    report = _report(file, is_all)
    report["path"] = source.origin.shown(report["path"])
    if as_json:
        say_json(report)
        return
    tags = f", tags {','.join(report['tags'])}" if report["tags"] else ""
    say(f"{file.kind} {report['path']}{tags}")
    say(", ".join(f"{part} {byte_size(n)}" for part, n in report["bytes"].items() if n))
    for name, definition in file.signatures.items():
        _say_call(f"Signature {name}", definition, report["signatures"][name])
    _say_functions(file, report["functions"], is_all)
    if "graph" in report:
        title = "No signatures. Placeholders and likely outputs"
        _say_call(title, implied_signature(file), report["graph"])
    if report["loading"]["unsupported"] or report["loading"]["error"]:
        say()
        say("Restoring and initialising")
        _say_obstacles(report["loading"])


def _report(file: ModelFile, is_all: bool) -> dict[str, Any]:
    restore = file.restore
    report = {
        "path": str(file.stored.path),
        "kind": file.kind,
        "tags": sorted(file.tags),
        "bytes": {
            "graph": _bytes([file.stored.path]),
            "variables": _bytes(_checkpoint_files(restore.prefix)) if restore else 0,
            "assets": _bytes(set(file.asset_feeds.values())),
        },
        "signatures": {name: _call(file, each) for name, each in file.signatures.items()},
        "functions": _functions(file, is_all),
        "loading": _contents(
            file,
            [*file.asset_feeds, *([restore.filename_tensor] if restore else [])],
            [],
            [*file.init_ops, *([restore.restore_op] if restore else [])],
        ),
    }
    if file.signatures or file.has_objects:  # a TF2 graph has nothing else but its saver
        return report
    return report | {"graph": _call(file, implied_signature(file))}


def _functions(file: ModelFile, is_all: bool) -> dict[str, Any]:
    """Keras saves several for each layer, so those of the innermost objects may go by name only."""
    listed = file.functions.listed
    depths = sorted(path.count(".") for path in listed)
    deepest = depths[_MAX_FUNCTIONS] - 1 if len(depths) > _MAX_FUNCTIONS else math.inf
    return {
        path: {
            "traces": [_trace(file, trace) for trace in function.traces],
            "error": function.problem,
        }
        if is_all or path.count(".") <= max(deepest, 0)
        else None
        for path, function in listed.items()
    }


def _trace(file: ModelFile, trace: Trace) -> dict[str, Any]:
    report = {"call": describe_trace(trace)}
    try:
        file.connect(trace)
    except Error as error:
        sides = {"inputs": trace.signature.inputs, "outputs": trace.signature.outputs}
        return report | {key: _tensors(x) for key, x in sides.items()} | _failure(error)
    return report | _call(file, trace.signature)


def _checkpoint_files(prefix: Path) -> list[Path]:
    own = (f"{prefix.name}.index", f"{prefix.name}.data-")
    return [p for p in prefix.parent.iterdir() if p == prefix or p.name.startswith(own)]


def _bytes(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _call(file: ModelFile, definition: SignatureDef) -> dict[str, Any]:
    sides = definition.inputs, definition.outputs
    feeds, fetches = ([str(p) for p in ports_of(*side.values())] for side in sides)
    inputs, outputs = map(_tensors, sides)
    return {"inputs": inputs, "outputs": outputs, **_contents(file, feeds, fetches, [])}


def _tensors(infos: Mapping[str, TensorInfo]) -> dict[str, Any]:
    return {
        key: {"dtype": dtypes.name(x.dtype), "shape": x.shape, "kind": x.kind, "tensor": x.name}
        for key, x in infos.items()
    }


def _contents(
    file: ModelFile, feeds: list[str], fetches: list[str], targets: list[str]
) -> dict[str, Any]:
    """One broken signature must not hide the others, so its error is part of the report."""
    library = file.graph.library
    try:
        fed, wanted = ([parse_port(name) for name in names] for names in (feeds, fetches))
        nodes = _nodes(file, extract(file.graph, fed, wanted, targets))
        ops = Counter("(function call)" if node.op in library else node.op for node in nodes)
        unsupported = unsupported_nodes(nodes, library)
    except Error as error:
        return _failure(error)
    by_count = dict(sorted(ops.items(), key=lambda item: (-item[1], item[0])))
    return {"ops": by_count, "unsupported": unsupported, "error": None}


def _failure(error: Error) -> dict[str, Any]:
    return {"ops": {}, "unsupported": {}, "error": str(error)}


def _nodes(file: ModelFile, function: Function) -> list[Node]:
    require_modest_expansion(function, file.graph.library, set())
    reached = reachable_nodes(function, file.graph.library)
    return [node for _, node in reached if node.op != ARGUMENT]


def _say_call(title: str, definition: SignatureDef, report: Mapping[str, Any]) -> None:
    say()
    say(title)
    say_table(
        (side, key, _type(info), info.name)
        for side, infos in (("input", definition.inputs), ("output", definition.outputs))
        for key, info in infos.items()
    )
    if ops := report["ops"]:
        counts = ", ".join(f"{op}\N{NO-BREAK SPACE}{count}" for op, count in ops.items())
        text = f"{counted(sum(ops.values()), 'node')}: {counts}"
        for line in click.wrap_text(text, 100, "  ", "    ").splitlines():
            say(line.replace("\N{NO-BREAK SPACE}", " "))
    _say_obstacles(report)


def _say_functions(file: ModelFile, functions: Mapping[str, Any], is_all: bool) -> None:
    for path, report in functions.items():
        if report and (report["traces"] or is_all):
            say()
            say(f"Function {path}")
            parameters = file.functions.listed[path].parameters.parameters
            for number, trace in enumerate(report["traces"], 1):
                say(f"  {number}. {trace['call']}")
                if not trace["inputs"].keys() <= parameters.keys():
                    say(f"     inputs by name: {', '.join(trace['inputs'])}")
                _say_obstacles(trace)
            if report["error"]:
                say(f"  cannot run: {report['error']}")
    if hidden := sum(not (x and (x["traces"] or is_all)) for x in functions.values()):
        say()
        say(f"--all-functions lists {counted(hidden, 'more function')}.")
    if file.has_objects and not (functions or file.signatures):
        say()
        say("It was saved with no signature and no tf.function, so there is nothing to call.")


def _type(info: TensorInfo) -> str:
    return (
        "unknown" if info.dtype == dtypes.VARIANT and not info.components else describe_info(info)
    )


def _say_obstacles(report: Mapping[str, Any]) -> None:
    for op, names in report["unsupported"].items():
        say(f"  unsupported: {op}, in {counted(len(names), 'node')} such as {names[0]!r}")
    if report["error"]:
        say(f"  cannot run: {report['error']}")
