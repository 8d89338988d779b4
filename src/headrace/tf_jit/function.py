"""`jit`, and the choice of a trace for each call."""

from __future__ import annotations

import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.artifact.cache.folder import configured_folder
from headrace.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from headrace.runtime.log import Compilation, Log
from headrace.runtime.settings import Settings

if TYPE_CHECKING:
    from headrace.tf_jit.trace import Trace

_MAX_FORMS = 256
_PLAIN = frozenset({int, bool, str, bytes, type(None)})


def jit(
    function: Callable[..., Any],
    *,
    backend: str = "native",
    threads: int | None = None,
    timeout: float | None = None,
    exact: bool = False,
    precision: str = "float32",
) -> Jitted:
    """Run a `tf.function`, a Python function of TensorFlow ops or a Keras model with headrace.

    The result takes and gives what `tf.function(function)` does. Variables are read at their
    current values, and writes reach them. The keywords are those of `load`.
    """
    if not callable(function):
        raise InvalidArgumentError(f"jit takes a function or model, not {type(function).__name__}")
    if importlib.util.find_spec("tensorflow") is None:
        raise FailedPreconditionError("jit needs TensorFlow: pip install tensorflow")
    # This is the user's own code, which may read what the user may.
    settings = Settings(backend, threads, timeout, exact, (Path("/"),), precision)
    return Jitted(function, settings)


def _is_keras(function: Callable[..., Any]) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(function).__mro__}
    if "keras" in packages and (name := sys.modules["keras"].backend.backend()) != "tensorflow":
        raise UnimplementedError(f"jit needs Keras to use TensorFlow, but it uses {name}")
    return bool(packages & {"keras", "tf_keras"})


def _for_any_batch(model: Callable[..., Any]) -> Any:
    """Keras layers take sizes that are not known, so one trace can serve every batch."""
    import tensorflow as tf

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return model(*args, **kwargs)

    # TensorFlow can generalise traces only if each has the same parameters.
    return tf.function(call, reduce_retracing=True)


class _Tracing(threading.local):
    depth = 0


_tracing = _Tracing()


class Jitted:
    """Made by `headrace.jit`."""

    def __init__(self, function: Any, settings: Settings) -> None:
        import tensorflow as tf

        from headrace.tf_jit.state import State

        functools.update_wrapper(self, function, updated=())
        self._is_keras = _is_keras(function)
        if self._is_keras:
            function = _for_any_batch(function)
        elif not isinstance(function, tf.types.experimental.Callable):
            function = tf.function(function)
        self._function, self._settings = function, settings
        self._state, self._log, self._backend = State(), Log(), settings.make_backend()
        if settings.backend == "native":
            self._backend.folder = configured_folder()  # type: ignore[attr-defined]
        self._is_eager, self._tensor_type = tf.executing_eagerly, tf.__internal__.EagerTensor
        self._traces: dict[Any, Trace] = {}
        self._known: dict[Hashable, tuple[Trace, list[int]] | None] = {}
        """By the form of a call, its trace and which of its leaves are that trace's inputs."""

    @property
    def compilations(self) -> tuple[Compilation, ...]:
        """The latest programs built for it, each with the reason for it."""
        return tuple(self._log.compilations)

    def __get__(self, instance: Any, owner: Any = None) -> Jitted:
        """As a method it has traces for each object, as `tf.function` has."""
        if instance is None or self._is_keras or not hasattr(self._function, "__get__"):
            return self
        if (name := f"_jitted_{id(self)}") not in vars(instance):
            vars(instance)[name] = Jitted(self._function.__get__(instance, owner), self._settings)
        return vars(instance)[name]  # type: ignore[no-any-return]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_keras:
            args, kwargs = (args, kwargs), {}
        if not self._is_eager():
            if _tracing.depth:  # it becomes part of the jitted function that calls it
                return self._function(*args, **kwargs)
            raise FailedPreconditionError(
                "a jitted function cannot be called inside a tf.function or a graph; "
                "jit the outermost function instead"
            )
        leaves: list[Any] = []
        form = self._form((args, kwargs), leaves)
        if known := self._known.get(form):
            return known[0]([leaves[i] for i in known[1]])
        trace = self._trace(args, kwargs)
        flat = self._flat_inputs(trace.concrete, args, kwargs)
        if form is not None and form not in self._known:
            if len(self._known) >= _MAX_FORMS:
                self._known.clear()
            order = self._order(trace.concrete, args, kwargs)
            self._known[form] = None if order is None else (trace, order)
        return trace(flat)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        from headrace.tf_jit.trace import Trace

        concrete = self._function
        if hasattr(concrete, "get_concrete_function"):
            _tracing.depth += 1
            try:
                concrete = concrete.get_concrete_function(*args, **kwargs)
            finally:
                _tracing.depth -= 1
        with self._state.store.lock:
            if concrete not in self._traces:
                shared = self._state, self._settings, self._backend, self._log
                self._traces[concrete] = Trace(concrete, *shared)
            return self._traces[concrete]

    def _form(self, value: Any, leaves: list[Any]) -> Hashable | None:
        """All that decides the trace, for common arguments. TensorFlow's way is far slower."""
        kind = type(value)
        if kind is self._tensor_type:
            leaves.append(value)
            return value._datatype_enum(), value._shape_tuple()
        if kind is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
            leaves.append(value)
            return value.dtype.str, value.shape
        if kind in _PLAIN or kind is float:
            return kind.__name__, repr(value)
        if kind not in (tuple, list, dict):
            return None
        forms = [self._form(x, leaves) for x in (value.values() if kind is dict else value)]
        return None if None in forms else (repr([*value] if kind is dict else kind), *forms)

    def _order(self, concrete: Any, args: Any, kwargs: Any) -> list[int] | None:
        """None if TensorFlow converts an argument, or takes an input from elsewhere."""
        import tensorflow as tf

        probes: list[Any] = []

        def probed(value: Any) -> Any:
            if type(value) in (self._tensor_type, np.ndarray):
                probes.append(tf.identity(value))
                return probes[-1]
            if type(value) is dict:
                return {key: probed(x) for key, x in value.items()}
            return type(value)(map(probed, value)) if type(value) in (tuple, list) else value

        try:
            flat = self._flat_inputs(concrete, *probed((args, kwargs)))
        except (TypeError, ValueError):
            return None
        position = {id(probe): i for i, probe in enumerate(probes)}
        return [position[id(x)] for x in flat] if position.keys() >= {*map(id, flat)} else None

    def _flat_inputs(self, concrete: Any, args: Any, kwargs: Any) -> list[Any]:
        """As TensorFlow binds, converts and checks them. It has no public way to stop there."""
        from tensorflow.python.eager.polymorphic_function import function_type_utils

        bind, function = function_type_utils.canonicalize_function_inputs, self._function
        if function is not concrete:
            given = bind(args, kwargs, function._function_type, function._default_values)
            args, kwargs = given.args, given.kwargs
        return [*concrete.function_type.unpack_inputs(bind(args, kwargs, concrete.function_type))]
