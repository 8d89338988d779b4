"""Reads and checks TensorFlow Serving's config files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from headrace.backends.cpu.cores import usable_cores
from headrace.errors import InvalidArgumentError, PermissionDeniedError, UnimplementedError
from headrace.formats import serving as messages
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.schema import Message
from headrace.serving.options import Options
from headrace.serving.status import quoted

METRICS_PATH = "/monitoring/prometheus/metrics"

_OTHER_MODEL_TYPE = 2


def _read(message_name: str, path: Path) -> Message:
    with translate_os_errors(path):
        return messages.parse_text(message_name, path.read_bytes(), path)


@dataclass(frozen=True)
class ModelConfig:
    name: str
    base_path: Path
    latest: int | None = 1
    """How many of the newest versions serve. None stands for all."""
    specific: frozenset[int] | None = None
    """The only versions that may serve."""
    labels: Mapping[str, int] = field(default_factory=dict)


def first_models(options: Options) -> list[ModelConfig]:
    if options.model_config_file:
        return read_models(options.model_config_file)
    if options.model:
        path = options.model.absolute()
        return [ModelConfig(options.model_name or _name_of(path.resolve()), path)]
    assert options.model_base_path
    return [ModelConfig(options.model_name or "default", _local(options.model_base_path))]


def _name_of(path: Path) -> str:
    """One that can stand in a URL as it is."""
    name = path.name if path.is_dir() else path.name.partition(".")[0]
    if name.isdecimal() or name == "saved_model":
        return _name_of(path.parent)
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name) or "default"


def _local(base_path: str) -> Path:
    path = base_path.removeprefix("file://")
    if re.match(r"[A-Za-z][\w+.-]+://", path):
        problem = f"{quoted(path)} is not a local path"
        raise UnimplementedError(f"{problem}. Mount the models, or copy them to a folder.")
    if not path or "\0" in path:
        raise InvalidArgumentError(f"Expected a model's base_path; got {quoted(base_path)!r}")
    return Path(path).absolute()


def read_models(path: Path) -> list[ModelConfig]:
    return models_of(_read("ModelServerConfig", path))


def models_of(config: Message) -> list[ModelConfig]:
    # A file that is being written is empty for a moment, and must not unload every model.
    if not config.HasField("model_config_list"):
        raise InvalidArgumentError("The config has no model_config_list, the only supported kind")
    models: dict[str, ModelConfig] = {}
    for model in map(_model_of, config.model_config_list.config):
        if models.setdefault(model.name, model) is not model:
            problem = f"Illegal to list model {quoted(model.name)} multiple times in config list"
            raise InvalidArgumentError(problem)
    return list(models.values())


def _model_of(entry: Message) -> ModelConfig:
    name, policy = entry.name, entry.model_version_policy
    if not name:
        raise InvalidArgumentError("A model in the config list has no name")
    if entry.model_platform not in ("", "tensorflow") or entry.model_type == _OTHER_MODEL_TYPE:
        raise InvalidArgumentError(f'Model {quoted(name)}: the only platform is "tensorflow"')
    if entry.logging_config.sampling_config.sampling_rate:
        raise UnimplementedError(f"Model {quoted(name)}: logging_config is not supported")
    kind = policy.WhichOneof("kind")
    return ModelConfig(
        name,
        _local(entry.base_path),
        None if kind in ("all", "specific") else policy.latest.num_versions or 1,
        frozenset(policy.specific.versions) if kind == "specific" else None,
        dict(entry.version_labels),
    )


def require_under(folders: Iterable[Path], models: Iterable[ModelConfig]) -> None:
    """Wherever `..` and links lead."""
    allowed = [folder.resolve() for folder in folders]
    for model in models:
        if not any(map(model.base_path.resolve().is_relative_to, allowed)):
            problem = f"{quoted(model.base_path)} is outside the server's folders"
            raise PermissionDeniedError(f"{problem}. Start it with --allow_models_under.")


@dataclass(frozen=True)
class Batching:
    """The sizes are in rows."""

    max_request_size: int
    max_size: int
    timeout: float
    max_enqueued: int
    threads: int
    allowed_sizes: tuple[int, ...]
    pads: bool


def read_batching(path: Path | None) -> Batching:
    """With no file, TensorFlow Serving's defaults."""
    given = _read("BatchingParameters", path) if path else messages.new("BatchingParameters")

    def number(name: str, default: int, least: int = 1) -> int:
        value: int = getattr(given, name).value if given.HasField(name) else default
        if value < least:
            raise InvalidArgumentError(f"{path}: {name} must be at least {least}; was {value}")
        return value

    size = largest = number("max_batch_size", 1000)
    if given.enable_large_batch_splitting.value:
        size = min(number("max_execution_batch_size", largest), largest)
    allowed = tuple(given.allowed_batch_sizes)
    if any(a >= b for a, b in zip((0, *allowed), allowed)):
        raise InvalidArgumentError(f"{path}: allowed_batch_sizes must be positive and increasing")
    if allowed and allowed[-1] not in (size, largest):
        problem = f"must match max_batch_size; last entry was {allowed[-1]}; expected {size}"
        raise InvalidArgumentError(f"{path}: Last entry in allowed_batch_sizes {problem}")
    return Batching(
        max_request_size=largest,
        max_size=size,
        timeout=number("batch_timeout_micros", 0, least=0) / 1e6,
        max_enqueued=max(number("max_enqueued_batches", 10) * size, largest),
        threads=number("num_batch_threads", usable_cores()),
        allowed_sizes=allowed,
        pads=given.pad_variable_length_inputs,
    )


def metrics_path(options: Options) -> str | None:
    if not options.monitoring_config_file:
        return METRICS_PATH if options.model else None
    prometheus = _read("MonitoringConfig", options.monitoring_config_file).prometheus_config
    return (prometheus.path or METRICS_PATH) if prometheus.enable else None


class Tls(NamedTuple):
    key: bytes
    certificate: bytes
    client_authority: bytes | None
    """Clients must show a certificate that this has signed."""


def read_tls(path: Path) -> Tls:
    given = _read("SSLConfig", path)
    if not (given.server_key and given.server_cert):
        raise InvalidArgumentError(f"{path} must give server_key and server_cert")
    if given.client_verify and not given.custom_ca:
        raise InvalidArgumentError(f"{path}: client_verify needs custom_ca")
    return Tls(
        given.server_key, given.server_cert, given.custom_ca if given.client_verify else None
    )
