"""Optimise a model for its signatures or for the tensors that the user names, and write it."""

from __future__ import annotations

import functools
import gc
import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from headrace.errors import InvalidArgumentError
from headrace.export.passes.preserve_shape_errors import preserve_shape_errors
from headrace.export.pipeline import FREEZE, NAMES, Change, Pipeline, count_nodes
from headrace.export.saver import freeze_variables
from headrace.formats.checkpoints.checkpoint import Entry
from headrace.formats.filesystem.file_access import require_own_graph, require_readable
from headrace.formats.saved_model import rewritten_model
from headrace.formats.saved_model.header import tensor_names
from headrace.formats.saved_model.library import StoredLibrary
from headrace.formats.saved_model.model_file import ModelFile
from headrace.graph.model import Function, Graph
from headrace.graph.passes.editing import distinct
from headrace.graph.passes.prune import check_name
from headrace.graph.traversal import ancestors, parse_port, predecessors, pruned
from headrace.optimize.scope import Scope, Workspace

FOLD_SECONDS = 60.0
_SPARE_BYTES = 64 << 20
"""Left free under protobuf's limit, for what folding adds."""


@dataclass(frozen=True)
class Request:
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    keep: Sequence[str] = ()
    passes: Collection[str] = NAMES
    fold_seconds: float = FOLD_SECONDS


@dataclass(frozen=True)
class Report:
    before: int
    after: int
    changes: list[Change]
    frozen_variables: int
    notes: list[str]


def optimize_model(
    model: ModelFile,
    destination: Path,
    request: Request,
    inputs: Collection[Path] = (),
    allowed: Collection[Path] = (),
) -> Report:
    """`inputs` are files that the result must not replace, besides the model itself."""
    rewritten_model.check_destination(model, destination, inputs)
    # The result holds what is read, so it must be the model's own, or allowed.
    readable, advice = [model.folder, *allowed], "; to let it be read, pass --allow-files"
    require_own_graph(model.folder, readable, advice)
    if model.restore:
        require_readable(os.fsencode(model.restore.prefix), readable, advice)
    with _no_garbage_collection():
        job = _Job(model, request)
        rewritten_model.write(model, job.run(), destination, inputs)
    changes = job.pipeline.changes
    return Report(changes[0].after, changes[-1].after, changes[1:], job.frozen, job.notes)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Each full collection walks the whole graph, and finds nothing to free."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Job:
    def __init__(self, model: ModelFile, request: Request) -> None:
        self._model, self._request = model, request
        library = model.graph.library
        assert isinstance(library, StoredLibrary)
        self.pipeline = Pipeline(request.passes)
        work = Workspace(library, model.graph.producer, request.fold_seconds)
        work.optimize = self.pipeline
        work.is_sealed = functools.cache(functools.partial(rewritten_model.is_sealed, library))
        fed, self._ends = _ends(model, request)
        self._saver: tuple[str, ...] = ()
        self._checkpoint: list[Entry] | Path | None = None
        if restore := model.restore:
            names = restore.filename_tensor, restore.restore_op, restore.save_tensor
            self._saver, self._checkpoint = _nodes(model.graph, names), restore.prefix
            fed += _nodes(model.graph, names[:1])
        self._scope = Scope(work, frozenset(fed))
        self._room = rewritten_model.MAX_GRAPH_BYTES - rewritten_model.graph_bytes(model)
        self._room -= _SPARE_BYTES
        self.frozen = 0
        self.notes: list[str] = []

    def run(self) -> rewritten_model.Rewritten:
        pipeline, scope, start = self.pipeline, self._scope, time.perf_counter()
        graph = Function(
            "main", self._model.graph.nodes, (), (), distinct(self._ends + self._saver)
        )
        pipeline.record("read", graph, scope, start)
        graph = pruned(graph)
        pipeline.record("prune", graph, scope, start)
        graph = pipeline(self._freeze(pipeline.run("inline", graph, scope)), scope)
        # A variable that only a dead branch wrote is now seen to be constant.
        if (again := self._freeze(graph)) is not graph:
            graph = pipeline(again, scope)
        if scope.work.fold_seconds <= 0:
            self.notes.append("The time for folding ran out, so some constants are left unfolded.")
        if isinstance(self._checkpoint, Path) and FREEZE in self._request.passes:
            self.notes.append("The saver is of an unusual kind, so no variable was frozen.")
        graph = preserve_shape_errors(graph, scope)
        last = pipeline.changes[-1]
        pipeline.changes[-1] = replace(last, after=count_nodes(graph, scope))
        finish = functools.partial(preserve_shape_errors, scope=Scope(scope.work, depth=1))
        model, used = self._model, (*(self._request.outputs or ()), *self._request.keep)
        init_ops = [name for name in model.init_ops if not model.can_do_without(name, used)]
        return rewritten_model.Rewritten(graph.nodes, self._checkpoint, finish, init_ops)

    def _freeze(self, graph: Function) -> Function:
        restore, start = self._model.restore, time.perf_counter()
        if not restore or not self._checkpoint or FREEZE not in self._request.passes:
            return graph
        result = freeze_variables(graph, self._scope, self._model, self._ends, self._room)
        kept = len(self._checkpoint) if isinstance(self._checkpoint, list) else None
        if result is None or len(result.entries) == kept:
            return graph
        self._checkpoint = result.entries
        self.frozen += result.variables
        self._room -= result.frozen_bytes
        self.pipeline.record(FREEZE, result.graph, self._scope, start)
        return result.graph


def _nodes(graph: Graph, names: Iterable[str]) -> tuple[str, ...]:
    return distinct(node for name in names if (node := parse_port(name).node) in graph.nodes)


def _ends(model: ModelFile, request: Request) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The nodes that callers may feed, and all that they use, the saver aside."""
    graph, signatures = model.graph, model.signatures.values()
    for name in (*(request.inputs or ()), *(request.outputs or ()), *request.keep):
        check_name(graph, name)
    fed = [*(request.inputs or ()), *request.keep, *model.asset_feeds]
    fetched = [*(request.outputs or ()), *model.init_ops, *rewritten_model.names_for_loaders(model)]
    for signature in signatures:
        fed += tensor_names(signature.inputs.values())
        fetched += tensor_names(signature.outputs.values())
    if not signatures and not request.outputs and not request.keep:
        if model.kind != "GraphDef":
            raise InvalidArgumentError("the model has no signature, so name its ends with --keep")
        ancestors(graph.nodes, graph.nodes)  # refuses a cycle, which would leave no last node
        used = {name for node in graph.nodes.values() for name in predecessors(node)}
        fetched += (name for name in graph.nodes if name not in used)
    if not signatures and request.inputs is None:
        needed = pruned(Function("main", graph.nodes, (), (), _nodes(graph, fetched + fed)))
        fed += (name for name, node in needed.nodes.items() if node.op.startswith("Placeholder"))
    return _nodes(graph, fed), _nodes(graph, fetched + fed)
