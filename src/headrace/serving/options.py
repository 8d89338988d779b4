"""What a server is started with. The names are those of tensorflow_model_server's flags."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

MAX_REQUEST_BYTES = 512 << 20
MAX_QUEUED_REQUESTS = 4096


@dataclass(frozen=True)
class Loading:
    """How each version is loaded, in the process that compiles it and in the server alike."""

    tags: Sequence[str] | None = None
    plugins: Sequence[Path] = ()
    threads: int | None = None
    exact: bool = False
    precision: str = "float32"
    allow_files: Sequence[Path] = ()
    warm_up_rounds: int = 1
    """How often each warm-up request is run."""
    checks_method_names: bool = False


@dataclass(frozen=True)
class Options:
    loading: Loading
    model: Path | None
    """Given in place of TensorFlow Serving's flags. The server then waits for no version."""
    model_name: str | None
    model_base_path: str | None
    model_config_file: Path | None
    host: str
    port: int
    rest_api_port: int
    grpc_socket_path: Path | None
    grpc_channel_arguments: str
    ssl_config_file: Path | None
    enable_grpc_healthcheck_service: bool
    enable_serialization_as_tensor_content: bool
    rest_api_timeout_in_ms: int
    rest_api_enable_cors_support: bool
    monitoring_config_file: Path | None
    enable_batching: bool
    batching_parameters_file: Path | None
    enable_per_model_batching_parameters: bool
    file_system_poll_wait_seconds: int
    model_config_file_poll_wait_seconds: int
    max_num_load_retries: int
    load_retry_interval_micros: int
    num_load_threads: int
    allow_version_labels_for_unavailable_models: bool
    allow_models_under: Sequence[Path]
    concurrent_calls: int | None
    max_request_bytes: int
    max_queued_requests: int
