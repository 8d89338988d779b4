"""`headrace.load`, and the `Model` that it returns."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from headrace.dtypes import Array
from headrace.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
    translate_errors,
)
from headrace.forking import new_lock
from headrace.formats.filesystem.file_access import require_own_graph
from headrace.formats.filesystem.origin import Origin
from headrace.graph.model import parse_port
from headrace.runtime import dropped
from headrace.runtime.call import Call
from headrace.runtime.feeds import as_tensor
from headrace.runtime.loading_clock import LoadingClock
from headrace.runtime.model_source import ModelSource, open_model
from headrace.runtime.session import Session
from headrace.runtime.settings import Settings, absolute_paths, as_path
from headrace.runtime.tuples import picker
from headrace.signature import Signature, UnknownName, require_open
from headrace.state.resources import Variable

if TYPE_CHECKING:  # a warm start does without protobuf
    from headrace.formats.checkpoints.checkpoint import Entry
    from headrace.formats.saved_model.model_file import ModelFile
    from headrace.traced.function import Functions

PathLike = str | os.PathLike[str]

DEFAULT_SIGNATURE = "serving_default"
_MAX_CALLS = 128
_Route = tuple[Call, Callable[[Mapping[str, Any]], Sequence[Any]]]
_LISTS = (list, tuple)
_FAULTS_OF_A_MODEL = (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)


def load(
    path: PathLike,
    *,
    tags: Iterable[str] | None = None,
    backend: str = "native",
    threads: int | None = None,
    timeout: float | None = None,
    exact: bool = False,
    precision: str = "float32",
    allow_files: Iterable[PathLike] = (),
) -> Model:
    """Load a SavedModel, a binary or text GraphDef, or a .meta file with its checkpoint.

    `path` may also be a folder of numbered versions, or a zip or tar archive of a model.
    `tags` picks one of a SavedModel's graphs. `threads` defaults to the cores that the process may
    use. `timeout` limits each call, in seconds. `exact` does without Winograd's convolution, which
    is faster and has about five times the rounding error. `precision` may be "bfloat16" or "int8",
    which give up accuracy in large matrix products and convolutions for speed and memory.
    `allow_files` lists files and folders outside the model's own that it may read.
    """
    settings = Settings(backend, threads, timeout, exact, absolute_paths(allow_files), precision)
    tags = None if tags is None else _tags(tags)
    dropped.collect()
    # A child that was forked now would find modules half imported.
    with translate_errors(), new_lock():
        settings.origin = Origin(as_path(path))
        with settings.origin.reading() as found:
            model = Model(source := open_model(found, tags, settings), settings)
    dropped.watch(model._session, [model, *model.signatures.values()], source.snapshot.size)
    return model


def _tags(given: Any) -> list[str]:
    tags = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(tag, str) for tag in tags):
        raise InvalidArgumentError(f"tags must be a list of str, not {given!r}")
    return tags


class Model:
    """Made by `headrace.load`."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        settings.readable += (source.folder,)
        require_own_graph(source.folder, settings.readable)
        source.snapshot.complete(source.manifest.kind)
        self._loaded: ModelSource | None = source
        session = Session(lambda: source.graph, settings, source.plans)
        self._open: Session | None = session
        session.snapshot = source.snapshot
        self._calls: dict[tuple[str | None, ...], _Route] = {}
        self.signatures: Mapping[str, Signature] = MappingProxyType(
            _Signatures({key: Signature(session, key, d) for key, d in source.signatures.items()})
        )
        self._default = (
            next(iter(source.signatures)) if len(source.signatures) == 1 else DEFAULT_SIGNATURE
        )
        self.variables = Variables(session)
        self._functions: Functions | None = None
        source.restore_into(session, self._restore)
        for name in source.manifest.init_ops:
            try:
                self._run_once(name, {})
            except _FAULTS_OF_A_MODEL:
                if not self._file.can_do_without(name):
                    raise

    @property
    def _session(self) -> Session:
        return require_open(self._open)

    @property
    def _source(self) -> ModelSource:
        return require_open(self._loaded)

    @property
    def _file(self) -> ModelFile:
        return self._source.file

    def _restore(self) -> None:
        if restore := self._source.restore:
            self._run_once(restore.restore_op, {restore.filename_tensor: restore.prefix})

    def _run_once(self, target: str, paths: Mapping[str, Path]) -> None:
        paths = {**self._source.asset_feeds, **paths}
        ports = [parse_port(name) for name in paths]
        call = Call(self._session, ports, [], [target], on_host=True)
        state = self._session.state
        outer, state.deadline = state.deadline, LoadingClock(self._session.settings.timeout)
        try:
            call([np.array(os.fsencode(path), object) for path in paths.values()])
        finally:
            state.deadline = outer

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy loads the same files, and takes the current variables and tables."""
        from headrace.runtime import pickling

        file, settings = self._file, self._session.settings
        origin = settings.origin
        unpacked = origin.unpacked if origin else None
        path = origin.path if origin and unpacked else file.folder / file.stored.path.name
        names = "backend", "threads", "timeout", "exact", "precision"
        options = {name: getattr(settings, name) for name in names}
        options["tags"] = None if file.kind == "GraphDef" else sorted(file.tags)
        lasting = (x for x in settings.readable if not (unpacked and x.is_relative_to(unpacked)))
        options["allow_files"] = list(map(str, dict.fromkeys(lasting)))
        state = pickling.state_of(self._session, unpacked)
        digest = pickling.digest_of(self._source)
        return _unpickle, (pickling.VERSION, str(path), digest, options, state)

    def __repr__(self) -> str:
        if self._open is None:
            return "<Model, closed>"
        origin, folder = self._session.settings.origin, str(self._source.folder)
        shown = origin.shown(folder) if origin else folder
        return f"<Model {shown!r} with signatures {list(self.signatures)}>"

    @property
    def functions(self) -> Functions:
        """A TF2 model's traced functions, by attribute path, as in "encoder.tokenize"."""
        if self._functions is None:
            with self._session.compile_lock, translate_errors():
                from headrace.traced.function import Functions

                if self._functions is None:
                    self._functions = Functions(self._session, self._source)
        return self._functions

    def __call__(self, /, *args: Any, **inputs: Any) -> Any:
        """Call `serving_default`, or the only signature.

        With positional arguments, or if there is no signature, call the function `__call__`.
        """
        if not args and self.signatures:
            return self.signatures[self._default](**inputs)
        if "__call__" in self.functions:
            return self.functions["__call__"](*args, **inputs)
        if self.signatures:
            names = list(self.signatures[self._default].inputs)
            problem = f"the model has no function '__call__', so give {names} as keywords"
            raise _NotByPosition(problem)
        if self.functions:
            have = f"model.functions has {self.functions._offer()}"
            raise UnknownName(f"the model has no signature and no function '__call__'; {have}")
        return self.signatures[self._default](**inputs)  # which says that there is none

    def run(
        self,
        fetches: Sequence[str],
        feeds: Mapping[str, Any] | None = None,
        targets: Sequence[str] = (),
    ) -> list[Array]:
        """Compute tensors by name. `targets` are nodes to run for their effects."""
        route = None
        if type(fetches) in _LISTS and type(targets) in _LISTS and type(feeds) is dict:
            try:  # noqa: SIM105, as a context manager takes longer than a small model
                route = self._calls.get((*fetches, None, *feeds, None, *targets))
            except (TypeError, ValueError):  # a tensor among the names, which is refused below
                pass
        feeds = feeds or {}
        call, take = route or self._call_for(fetches, feeds, targets)
        return call(take(feeds))

    def _call_for(
        self, fetches: Sequence[str], feeds: Mapping[str, Any], targets: Sequence[str]
    ) -> _Route:
        """One call serves every order of the same feeds."""
        if isinstance(fetches, str) or isinstance(targets, str):
            raise InvalidArgumentError("fetches and targets are lists of names, not one string")
        if not isinstance(feeds, dict | Mapping):
            raise InvalidArgumentError(f"feeds is a dict by name, not {type(feeds).__name__}")
        fed = sorted(_names("feeds", feeds))
        fetches, targets = _names("fetches", fetches), _names("targets", targets)
        keys = [(*fetches, None, *order, None, *targets) for order in (fed, feeds)]
        if (found := self._calls.get(keys[0])) is None:
            ports, wanted = ([parse_port(name) for name in names] for names in (fed, fetches))
            nodes = [parse_port(name).node for name in targets]
            found = Call(self._session, ports, wanted, nodes, labels=fed), picker(fed)
        self._calls = dict([*self._calls.items(), *((key, found) for key in keys)][-_MAX_CALLS:])
        return found

    def close(self) -> None:
        """Free the model's memory now. Calls under way finish, and later ones raise."""
        self.variables._close()
        if self._functions is not None:
            self._functions._close()
        for signature in self.signatures.values():
            signature._close()
        self._open, self._loaded, self._calls = None, None, {}
        gc.collect()  # a session and its functions refer to each other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *problem: object) -> None:
        self.close()

    def save(self, path: PathLike) -> None:
        """Write a SavedModel with the current values of the variables and tables."""
        self._save(as_path(path))

    @translate_errors()
    def _save(self, path: Path) -> None:
        from headrace.formats.saved_model.model_file import write_saved_model

        entries: list[Entry] = []
        # A model that came with no checkpoint may have been given its values since.
        if restore := self._file.restore or (self._file.saver if self.variables else None):
            self._session.state.saved = entries
            try:
                with self._session.store.lock:
                    target = parse_port(restore.save_tensor).node
                    self._run_once(target, {restore.filename_tensor: Path("variables")})
            finally:
                self._session.state.saved = None
        write_saved_model(self._file, path, entries)


def _names(what: str, given: Iterable[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, (tuple, list, Iterable)) else (given,)
    for name in names:
        if not isinstance(name, str):
            raise InvalidArgumentError(f"{what} go by name, as in 'a:0', not {type(name).__name__}")
    return names


def _unpickle(version: int, path: str, digest: object, options: Any, state: Any) -> Model:
    from headrace.runtime import pickling

    pickling.require_form(version)
    with pickling.loading_again(path):
        model = load(path, **options)
    if pickling.digest_of(model._source) != digest:
        raise FailedPreconditionError(f"{path} has changed since the pickled model was loaded")
    pickling.put_state(model._session, state)
    return model


class _NotByPosition(InvalidArgumentError, TypeError):
    """Also what Python raises for an argument that must be a keyword."""


class _Signatures(dict[str, Signature]):
    def __missing__(self, key: str) -> Signature:
        have = f"it has {list(self)}" if self else "it has none, so name tensors with model.run"
        raise UnknownName(f"the model has no signature {key!r}; {have}")


class Variables(Mapping[str, Array]):
    """The initialised variables, by name. Reading gives a copy; assigning keeps dtype and shape."""

    def __init__(self, session: Session) -> None:
        self._open: Session | None = session

    def _close(self) -> None:
        self._open = None

    def _by_name(self) -> dict[str, Variable]:
        variables = list(require_open(self._open).variables.values())
        return {v.name: v for v in variables if v.name and isinstance(v.content, np.ndarray)}

    def _find(self, name: str) -> Variable:
        variables = self._by_name()
        if name not in variables:
            raise UnknownName(f"the model has no variable {name!r}; it has {list(variables)[:20]}")
        return variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name())

    def __len__(self) -> int:
        return len(self._by_name())

    def __contains__(self, name: object) -> bool:
        return name in self._by_name()

    def __getitem__(self, name: str) -> Array:
        return np.array(self._find(name).read())

    def __setitem__(self, name: str, value: Any) -> None:
        variable = self._find(name)
        try:
            array = as_tensor(value, variable.dtype)
        except (ValueError, TypeError, OverflowError) as problem:
            raise InvalidArgumentError(
                f"variable {name!r} is {variable.dtype}: {problem}"
            ) from None
        if array.shape != variable.content.shape:
            shapes = f"{list(variable.content.shape)}, not {list(array.shape)}"
            raise InvalidArgumentError(f"variable {name!r} has shape {shapes}")
        variable.assign(array)
