"""A pipeline that headrace runs, and `load`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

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
from headrace.formats.drafts import input_among
from headrace.formats.graph_def import parse_graph
from headrace.graph.traversal import parse_port
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import Reader, dataset_of
from headrace.ops.resources import Variable
from headrace.optimize.prune import extract
from headrace.runtime.log import Log
from headrace.runtime.session import Session
from headrace.runtime.settings import Settings, absolute_paths, as_path
from headrace.runtime.support import unsupported_in
from headrace.vectorizer.effects import draws_by_seed

PathLike: TypeAlias = str | os.PathLike[str]
Watched: TypeAlias = Mapping[str, Callable[[], Array]]
"""By a variable's name, how to read the one in TensorFlow that it is a copy of."""


@translate_errors()
def load(path: PathLike, *, allow_files: Iterable[PathLike] = ()) -> Pipeline:
    """Load what `Pipeline.save` wrote. It may read only the files and folders in `allow_files`."""
    file = as_path(path)
    return Pipeline(files.read(file), absolute_paths(allow_files), {}, file.resolve())


class Pipeline:
    """Iterate over it any number of times. Made by `from_tensorflow` and `load`."""

    def __init__(
        self,
        stored: Stored,
        readable: tuple[Path, ...] | None,
        watched: Watched,
        file: Path | None = None,
    ) -> None:
        self._stored, self._watched, self._file = stored, watched, file
        self._nest = assembler(stored.structure)
        self._last_seen: dict[str, Array] = {}
        graph = parse_graph(stored.graph)
        function = extract(graph, [], [parse_port(stored.output)], [])
        if missing := unsupported_in(function, graph.library):
            hint = "; Python code needs headrace.data.vectorize, which leaves it to TensorFlow"
            calls_python = any("PyFunc" in op for op in missing)
            problem = f"the pipeline needs ops that headrace cannot run: {', '.join(missing)}"
            raise UnimplementedError(problem + hint * calls_python)
        nodes = function.nodes.values()
        self._has_seeded_draws = any(draws_by_seed(node, graph.library) for node in nodes)
        everywhere = (Path(Path.cwd().anchor),)
        settings = Settings(readable=everywhere if readable is None else readable)
        self._session = session = Session(graph, settings)
        session.state.log = Log()
        session.state.on_host = True  # building the stages happens once
        try:
            self._dataset = dataset_of(session.call(graph.library.define(function), [])[0])
        finally:
            session.state.on_host = False
        self._variables = {variable.name: variable for variable in session.variables.values()}
        for name, value in stored.variables.items():
            if name not in self._variables:
                raise DataLossError(f"the pipeline has a value for {name!r}, which it lacks")
            self._variables[name].assign(value)
        self._follow_tensorflow()

    def __repr__(self) -> str:
        count = self._dataset.cardinality
        return f"<Pipeline of {count} elements>" if count >= 0 else "<Pipeline>"

    def __iter__(self) -> Iterator[Any]:
        self._follow_tensorflow()
        reader = self._dataset.open()
        if self._has_seeded_draws:
            reader = _FromTheSeeds(reader, self._session)
        return prefetched(self._session, reader, self._nest, width_of(self._stored.structure))

    def _follow_tensorflow(self) -> None:
        for name, read in self._watched.items():
            value, last = read(), self._last_seen.get(name)
            if last is None or not _are_same(value, last):
                self._variables[name].assign(value)
                self._last_seen[name] = value

    def save(self, path: PathLike) -> None:
        """Write one file, with the pipeline's tensors and variables but not the files it reads."""
        if self._file and input_among([as_path(path)], [self._file]):
            raise AlreadyExistsError(f"the pipeline was loaded from {path}. Choose another name.")
        self._follow_tensorflow()
        values = {name: variable.read() for name, variable in self._variables.items()}
        files.write(self._stored._replace(variables=values), as_path(path))


class _FromTheSeeds(Reader):
    """A pass in which seeded random ops start again, as they do for each of tf.data's iterators."""

    def __init__(self, source: Reader, session: Session) -> None:
        super().__init__()
        self._source, self._session = source, session
        self._counters: dict[Variable, Array] = {}

    def produce(self, wanted: int) -> Chunk | None:
        with self._session.store.lock:  # other passes have their own counters
            for counter in self._seeded():
                if counter in self._counters:
                    counter.restore(self._counters[counter])
                else:
                    counter.start_again()
            chunk = self._source.read(wanted)
            self._counters = {counter: counter.read() for counter in self._seeded()}
            return chunk

    def _seeded(self) -> list[Variable]:
        return [x for x in self._session.variables.values() if x.initial and not x.is_seed]


def _are_same(x: Array, y: Array) -> bool:
    if x.dtype.hasobject:
        return np.array_equal(x, y)
    return x.shape == y.shape and x.tobytes() == y.tobytes()
