"""One loaded version of a model, with its signatures."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from headrace import dtypes
from headrace.backends.interface import Deadline
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.formats.saved_model.header import SignatureDef
from headrace.invocation.source import Source
from headrace.model import Model
from headrace.runtime.call import Call
from headrace.runtime.feeds import describe, fits
from headrace.serving.options import Loading
from headrace.signature import ports_of

if TYPE_CHECKING:
    from headrace.serving.batching import Batcher
    from headrace.serving.config import Batching

MAX_FILTERS = 32
"""How many sets of outputs get code of their own. For others, the whole signature runs."""

MAX_FORMS = 16
"""How many ways of departing from the declared shapes one endpoint compiles for."""

_FAILED_FORM_SECONDS = 60.0

Form = tuple[tuple[int | None, ...], ...]
"""The shape of each input, with None for a size that is open or not as declared."""


class Use(NamedTuple):
    """What clients ask of one version, and so will ask of the next."""

    signature: str
    outputs: tuple[str, ...] | None
    """None stands for all."""
    forms: list[Form]


class Servable:
    def __init__(self, name: str, version: int, path: Path, loading: Loading) -> None:
        self.name, self.version, self.loading = name, version, loading
        source = Source(
            path,
            loading.tags,
            loading.plugins,
            threads=loading.threads,
            exact=loading.exact,
            precision=loading.precision,
            allow_files=loading.allow_files,
        )
        self.settings = source.settings()
        self.model: Model = source.load(self.settings, cached=True)
        self.signatures: dict[str, SignatureDef] = self.model._source.signatures
        self.metadata = b""
        """A serialised SignatureDefMap."""
        self.method_names: dict[str, str] = {}
        self.batching: Batching | None = None
        self.users = 0
        """The requests in hand."""
        self.writes = False
        """Whether any call changes its state, so that others may have to wait for a lock."""
        self.endpoints = {key: Endpoint(self, key, None) for key in self.signatures}
        self._filtered: dict[tuple[str, tuple[str, ...]], Endpoint] = {}

    def endpoint(self, signature: str, outputs: Iterable[str]) -> Endpoint:
        """One that gives at least these outputs."""
        whole, key = self.endpoints[signature], (signature, tuple(sorted(outputs)))
        if len(key[1]) == len(whole.outputs):
            return whole
        if key not in self._filtered and len(self._filtered) < MAX_FILTERS:
            self._filtered.setdefault(key, Endpoint(self, *key))
        return self._filtered.get(key, whole)

    def close(self) -> None:
        self.endpoints, self._filtered = {}, {}
        self.model.close()

    def uses(self) -> list[Use]:
        every = *self.endpoints.values(), *self._filtered.copy().values()
        return [Use(x.signature, x.filter, x.proven_forms()) for x in every if x.has_answered]


class Endpoint:
    """A signature, or some of its outputs."""

    def __init__(self, servable: Servable, signature: str, filter: tuple[str, ...] | None) -> None:
        definition = servable.signatures[signature]
        self.servable, self.signature, self.filter = servable, signature, filter
        self.inputs, self.defaults = definition.inputs, definition.defaults
        self.outputs = {key: definition.outputs[key] for key in filter or definition.outputs}
        self.has_answered = False
        self.quick: dict[tuple[tuple[int, ...], ...], Call] = {}
        """For the shapes with which a call takes less time than handing it to a thread."""
        self.batcher: Batcher | None = None
        self._calls: dict[bool, Call] = {}
        self._forms: dict[Form, float] = {}
        """With the time until which each counts against the limit."""

    @functools.cached_property
    def is_dense(self) -> bool:
        infos = *self.inputs.values(), *self.outputs.values()
        return not any(x.components or x.dtype in (dtypes.VARIANT, dtypes.RESOURCE) for x in infos)

    def require_dense(self) -> None:
        if not self.is_dense:
            problem = "has a sparse, ragged or variant tensor, which the protocol cannot carry"
            raise UnimplementedError(f"Signature {self.signature!r} {problem}")

    def call(self, *, as_declared: bool) -> Call:
        """Other shapes have a call of their own, or they would make the usual programs generic."""
        if as_declared not in self._calls:
            self.require_dense()
            fed, fetched = (ports_of(*xs.values()) for xs in (self.inputs, self.outputs))
            variant = "" if as_declared else "other shapes"
            call = Call(
                self.servable.model._session, fed, fetched, labels=[*self.inputs], variant=variant
            )
            for feed, info in zip(call.feeds, self.inputs.values()):
                if feed.dtype != info.dtype:
                    raise feed.refusal(f"the signature says {dtypes.name(info.dtype)}")
            self.servable.writes |= bool(call.prepared.record.writes)
            self._calls.setdefault(as_declared, call)
        return self._calls[as_declared]

    def form_of(self, arrays: Sequence[Array]) -> Form | None:
        """None if the shapes are as declared."""
        pairs = [(x.shape, info.shape) for x, info in zip(arrays, self.inputs.values())]
        if all(declared is not None and fits(shape, declared) for shape, declared in pairs):
            return None
        return tuple(
            tuple(n if n == m else None for n, m in zip(shape, declared))
            if declared is not None and len(declared) == len(shape)
            else (None,) * len(shape)
            for shape, declared in pairs
        )

    def is_proven(self, form: Form) -> bool:
        return self._forms.get(form) == math.inf

    def proven_forms(self) -> list[Form]:
        return [form for form in self._forms.copy() if self.is_proven(form)]

    def admit(self, form: Form) -> None:
        """One that has only failed gives up its place after a while, so that it blocks no other."""
        if form not in self._forms:
            now = time.monotonic()
            self._forms = {other: end for other, end in self._forms.items() if end > now}
            if len(self._forms) >= MAX_FORMS:
                declared = (f"{k}: {describe(x.dtype, x.shape)}" for k, x in self.inputs.items())
                raise InvalidArgumentError(
                    f"The inputs are not as declared ({', '.join(declared)}), and the server has "
                    f"already compiled for {MAX_FORMS} other kinds of shape"
                )
            self._forms[form] = now + _FAILED_FORM_SECONDS

    def note_answer(self, form: Form | None) -> None:
        self.has_answered = True
        if form is not None:
            self._forms[form] = math.inf

    def compute(self, arrays: Sequence[Array], deadline: Deadline) -> list[Array]:
        """In this thread, before the version takes traffic."""
        results = self.call(as_declared=(form := self.form_of(arrays)) is None).until(
            deadline, arrays
        )
        self.note_answer(form)
        return results
