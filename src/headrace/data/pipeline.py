"""A pipeline that headrace runs, and `load`."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from headrace.data import stored as files
from headrace.data.prefetch import prefetched
from headrace.data.stored import Stored
from headrace.data.structure import assembler, width_of
from headrace.dtypes import Array
from headrace.errors import (
    AlreadyExistsError,
    DataLossError,
    UnimplementedError,
    translate_errors,
)
from headrace.forking import new_lock
from headrace.formats.filesystem.drafts import input_among
from headrace.formats.saved_model.graph_def import parse_graph
from headrace.graph.passes.prune import extract
from headrace.graph.traversal import parse_port, reachable_nodes
from headrace.ops.datasets.reader import dataset_of
from headrace.ops.registry import those_that_write
from headrace.runtime.log import Log
from headrace.runtime.session import Session
from headrace.runtime.settings import Settings, absolute_paths, as_path
from headrace.runtime.support import unsupported_in
from headrace.state.resources import Variable
from headrace.vectorizer.effects import is_seeded

if TYPE_CHECKING:
    from headrace.data.link import Link

PathLike: TypeAlias = str | os.PathLike[str]


@translate_errors()
def load(path: PathLike, *, allow_files: Iterable[PathLike] = ()) -> Pipeline:
    """Load what `Pipeline.save` wrote. It may read only the files and folders in `allow_files`."""
    file = as_path(path)
    return Pipeline(files.read(file), absolute_paths(allow_files), None, file.resolve())


class Pipeline:
    """Iterate over it any number of times. Made by `from_tensorflow` and `load`."""

    def __init__(
        self,
        stored: Stored,
        readable: tuple[Path, ...] | None,
        link: Link | None,
        file: Path | None = None,
    ) -> None:
        self._stored, self._link, self._file = stored, link, file
        self._nest = assembler(stored.structure)
        graph = parse_graph(stored.graph)
        function = extract(graph, [], [parse_port(stored.output)], [])
        if missing := unsupported_in(function, graph.library):
            listed = ", ".join(missing)
            raise UnimplementedError(f"the pipeline needs ops that headrace cannot run: {listed}")
        # The nodes outside the stages' functions only give variables their first values.
        reached = reachable_nodes(function, graph.library)
        nodes = [node for owner, node in reached if owner is not function]
        self._has_seeded_draws = any(map(is_seeded, nodes))
        self._writes = those_that_write(node.op for node in nodes)
        everywhere = (Path(Path.cwd().anchor),)
        settings = Settings(readable=everywhere if readable is None else readable)
        self._session = session = Session(graph, settings)
        # Other threads could not get at the variables while a turn that writes holds their lock.
        session.maps_side_by_side, self._drawing = not self._writes, new_lock()
        session.state.log = Log()
        session.state.on_host = True  # building the stages happens once
        try:
            with link.building(session) if link else nullcontext():
                self._dataset = dataset_of(session.call(graph.library.define(function), [])[0])
        finally:
            session.state.on_host = False
        self._variables = {x.name: x for x in session.variables.values() if x.name}
        for name, value in stored.variables.items():
            if name not in self._variables:
                raise DataLossError(f"the pipeline has a value for {name!r}, which it lacks")
            self._variables[name].assign(value)

    def __repr__(self) -> str:
        count = self._dataset.cardinality
        return f"<Pipeline of {count} elements>" if count >= 0 else "<Pipeline>"

    def __iter__(self) -> Iterator[Any]:
        reader, width = self._dataset.open(), width_of(self._stored.structure)
        turn = functools.partial(self._turn, {})
        return prefetched(self._session, reader, turn, self._nest, width)

    @contextmanager
    def _turn(self, counters: dict[Variable, Array]) -> Iterator[None]:
        """For a pass to make some elements. `counters` is its own state of the seeded ops."""
        with ExitStack() as stack:
            if self._writes or self._has_seeded_draws:
                stack.enter_context(self._session.store.lock if self._writes else self._drawing)
            if self._link and self._writes:
                stack.enter_context(self._link.variables.updating(self._writes))
            else:
                self._follow_tensorflow()
            if self._has_seeded_draws:
                stack.enter_context(self._drawing_from(counters))
            yield

    @contextmanager
    def _drawing_from(self, counters: dict[Variable, Array]) -> Iterator[None]:
        """Seeded ops start again in each pass, as they do for each of tf.data's iterators."""

        def seeded() -> list[Variable]:
            return [x for x in self._session.variables.values() if x.initial and not x.is_seed]

        for counter in seeded():
            if counter in counters:
                counter.restore(counters[counter])
            else:
                counter.start_again()
        yield
        counters.update((counter, counter.read()) for counter in seeded())

    def _follow_tensorflow(self) -> None:
        if self._link:
            with self._session.store.lock:
                self._link.variables.read()

    def save(self, path: PathLike) -> None:
        """Write one file, with the pipeline's tensors and variables but not the files it reads."""
        if self._link and self._link.python.count:
            problem = "the pipeline calls Python code, as from_generator and py_function do"
            raise UnimplementedError(f"{problem}, and a file cannot store that")
        if self._file and input_among([as_path(path)], [self._file]):
            raise AlreadyExistsError(f"the pipeline was loaded from {path}. Choose another name.")
        self._follow_tensorflow()
        values = {name: variable.read() for name, variable in self._variables.items()}
        graph = self._stored.graph
        graph = self._link.with_current_tables(graph) if self._link else graph
        files.write(self._stored._replace(graph=graph, variables=values), as_path(path))
