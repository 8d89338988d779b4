"""`model.functions`, and each `Function` in it."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from headrace.errors import FailedPreconditionError, InvalidArgumentError
from headrace.formats.saved_model.traces import SavedFunction, Trace, bind, filled
from headrace.runtime.feeds import fits
from headrace.runtime.log import Compilation
from headrace.runtime.session import Session
from headrace.signature import Signature, UnknownName, require_open
from headrace.traced import matching
from headrace.traced.describing import describe_arguments, list_traces

if TYPE_CHECKING:
    from headrace.runtime.model_source import ModelSource

_MAX_LISTED = 20


class Function:
    """A `tf.function` of a TF2 model. Call it as you would after `tf.saved_model.load`."""

    def __init__(
        self, name: str, saved: SavedFunction, session: Session, source: ModelSource
    ) -> None:
        self.name = name
        self._saved = saved
        self._open: tuple[Session, ModelSource] | None = session, source
        self._signatures: dict[Trace, Signature] = {}

    def __repr__(self) -> str:
        return f"<Function {self.name!r}, traced for:{list_traces(self._saved)}>"

    def _close(self) -> None:
        self._open = None
        for signature in list(self._signatures.values()):
            signature._close()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        traces = self._traces
        try:
            arguments = bind(self._saved.parameters, args, kwargs)
        except TypeError as problem:
            raise self._refusal(f"cannot take these arguments: {problem}") from None
        if (chosen := matching.choose(traces, arguments)) is None:
            raise self._refusal(f"has no trace for {describe_arguments(arguments, {})}")
        trace, inputs = chosen
        outputs = self._signature(trace)(**inputs)
        return filled(trace.result, lambda leaf: outputs[leaf.key])

    @property
    def signatures(self) -> tuple[Signature, ...]:
        """Each trace, with its tensors by name and its constants left out."""
        return tuple(map(self._signature, self._saved.traces))

    def compile(self, /, **shapes: Sequence[int | None]) -> None:
        """As a signature's, for each trace that takes these shapes and the default constants."""
        traces = matching.usual_traces(self._saved, dict.fromkeys(self._traces, shapes))
        traces = traces or [*self._traces]
        for trace in [x for x in traces if _may_take(x, shapes)] or traces[:1]:
            self._signature(trace).compile(**shapes)

    @property
    def compilations(self) -> tuple[Compilation, ...]:
        return tuple(x for each in list(self._signatures.values()) for x in each.compilations)

    @property
    def _traces(self) -> tuple[Trace, ...]:
        if problem := self._saved.problem:
            raise FailedPreconditionError(f"function {self.name!r} cannot be called: {problem}")
        return self._saved.traces

    def _signature(self, trace: Trace) -> Signature:
        if (found := self._signatures.get(trace)) is None:
            session, source = require_open(self._open)
            source.connect(trace)
            fresh = Signature(session, self.name, matching.signature_of(self._saved, trace))
            found = self._signatures.setdefault(trace, fresh)
        return found

    def _refusal(self, problem: str) -> InvalidArgumentError:
        traced = f"It was traced for:{list_traces(self._saved)}"
        return InvalidArgumentError(f"function {self.name!r} {problem}. {traced}")


def _may_take(trace: Trace, shapes: Mapping[str, Any]) -> bool:
    infos = trace.signature.inputs
    return all(
        key in infos and isinstance(shape, Sequence) and fits(tuple(shape), infos[key].shape)
        for key, shape in shapes.items()
    )


class Functions(Mapping[str, Function]):
    """By attribute path. Any path to a function finds it, and one of them is listed."""

    def __init__(self, session: Session, source: ModelSource) -> None:
        self._saved = source.functions
        self._by_path = {
            path: Function(path, saved, session, source)
            for path, saved in self._saved.listed.items()
        }

    def __repr__(self) -> str:
        return f"<Functions {list(self)}>"

    def _close(self) -> None:
        for function in self._by_path.values():
            function._close()

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_path)

    def __len__(self) -> int:
        return len(self._by_path)

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self._saved.find(path) is not None

    def __getitem__(self, path: str) -> Function:
        if not isinstance(path, str) or (found := self._saved.find(path)) is None:
            raise UnknownName(f"the model has no function {path!r}; it has {self._offer(path)}")
        return self._by_path[found]

    def _offer(self, wanted: object = "") -> str:
        """Keras saves several for each layer."""
        if len(self) <= _MAX_LISTED:
            return str(list(self) or "none")
        close = difflib.get_close_matches(str(wanted), list(self))
        return f"{len(self)}, such as {list(dict.fromkeys([*close, *self]))[:_MAX_LISTED]}"
