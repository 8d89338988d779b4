"""`headrace serve`, with tensorflow_model_server's flags in its spelling."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from headrace.cli.options import ALLOW_FILES, NUMERICS, PATH, PLUGIN, Decorator, comma_separated
from headrace.cli.output import say
from headrace.errors import UnimplementedError
from headrace.serving.options import MAX_QUEUED_REQUESTS, MAX_REQUEST_BYTES, Loading, Options

_PACKAGES = "grpc", "grpc_health", "orjson", "prometheus_client", "simdjson", "uvicorn"
_PORT, _COUNT = click.IntRange(0, 65535), click.IntRange(0)

# These tune what headrace does not have.
_WITHOUT_EFFECT = {
    "flush_filesystem_caches": click.BOOL,
    "num_tflite_interpreters_per_pool": click.INT,
    "num_tflite_pools": click.INT,
    "num_unload_threads": click.INT,
    "per_process_gpu_memory_fraction": click.FLOAT,
    "remove_unused_fields_from_bundle_metagraph": click.BOOL,
    "skip_initialize_tpu": click.BOOL,
    "tensorflow_inter_op_parallelism": click.INT,
    "tensorflow_session_config_file": click.STRING,
    "thread_pool_factory_config_file": click.STRING,
    "xla_cpu_compilation_enabled": click.BOOL,
    "xla_gpu_compilation_enabled": click.BOOL,
}
# These ask for it, unless they are false or empty.
_LACKING = {
    "enable_profiler": (click.BOOL, "has no profiler service; try headrace bench --profile"),
    "platform_config_file": (click.STRING, "has no other platforms"),
    "prefer_tflite_model": (click.BOOL, "does not run LiteRT models"),
    "use_alts_credentials": (click.BOOL, "has no ALTS; use --ssl_config_file"),
}


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A switch is `--name` or `--name=false`, and an empty value is no value."""
        switches = {name for x in self.params if x.metavar == "BOOL" for name in x.opts}
        given = (x for x in args if not (x.startswith("--") and x.find("=") == len(x) - 1))
        return super().parse_args(ctx, [f"{x}=true" if x in switches else x for x in given])


def _flag(name: str, kind: Any, default: Any = None, text: str | None = None) -> Decorator:
    metavar = "BOOL" if kind is click.BOOL else "N" if isinstance(kind, click.IntRange) else None
    return click.option(
        f"--{name}", type=kind, default=default, metavar=metavar, help=text, hidden=not text
    )


def _switch(name: str, text: str, default: bool = False) -> Decorator:
    return _flag(name, click.BOOL, default, text)


_OPTIONS = (
    click.argument("model", required=False, type=PATH),
    _flag("model_name", str, None, "By default MODEL's name, or else `default`."),
    _flag("model_base_path", str, None, "A folder of numbered versions, in place of MODEL."),
    _flag("model_config_file", PATH, None, "A ModelServerConfig, in place of MODEL."),
    _flag("host", str, "127.0.0.1", "Where to listen. 0.0.0.0 is everywhere."),
    _flag("port", _PORT, 8500, "For gRPC. 0 is none."),
    _flag("rest_api_port", _PORT, None, "By default 8501 with MODEL, and otherwise none."),
    _flag("grpc_socket_path", PATH, None, "A Unix socket for gRPC."),
    _flag("grpc_channel_arguments", str, "", "As key=value, with commas between."),
    _flag("ssl_config_file", PATH, None, "An SSLConfig, for gRPC."),
    _switch("enable_grpc_healthcheck_service", "On by default.", True),
    _switch("enable_serialization_as_tensor_content", "In Predict's responses."),
    _switch("enable_signature_method_name_check", "Refuse a signature of another method."),
    _flag("rest_api_timeout_in_ms", int, 30000, "0 is none."),
    _switch("rest_api_enable_cors_support", "Let pages of any origin call REST."),
    _flag("monitoring_config_file", PATH, None, "A MonitoringConfig."),
    _switch("enable_batching", "Join concurrent requests."),
    _flag("batching_parameters_file", PATH, None, "A BatchingParameters."),
    _switch("enable_per_model_batching_parameters", "From each version's batching_params.pbtxt."),
    _flag("file_system_poll_wait_seconds", _COUNT, 1, "0 looks for versions only once."),
    _flag("model_config_file_poll_wait_seconds", int, 0, "0 reads the config only once."),
    _flag("max_num_load_retries", _COUNT, 5, "For a version whose files do not change."),
    _flag("load_retry_interval_micros", int, 60_000_000, "Between those."),
    _flag("num_load_threads", _COUNT, 0, "How many versions may load at once."),
    _switch("allow_version_labels_for_unavailable_models", "If the label is new."),
    _switch("enable_model_warmup", "Run each version's warm-up requests. On by default.", True),
    _flag("num_request_iterations_for_warmup", int, 1, "How often to run each."),
    click.option(
        "--allow_models_under",
        type=PATH,
        multiple=True,
        help="A further folder whose models a reload over gRPC may name.",
    ),
    _flag("max_request_bytes", click.IntRange(1, 2**31 - 1), MAX_REQUEST_BYTES, "Also unpacked."),
    _flag("max_queued_requests", click.IntRange(1), MAX_QUEUED_REQUESTS, "With those that run."),
    _flag("rest_api_num_threads", _COUNT, 0, "How many calls may run at once."),
    _flag("grpc_max_threads", _COUNT, 0, "The same. The larger of the two counts."),
    click.option(
        "--threads",
        "--tensorflow_intra_op_parallelism",
        "--tensorflow_session_parallelism",
        "threads",
        type=_COUNT,
        metavar="N",
        help="For one call. By default, one for each usable core.",
    ),
    click.option(
        "--tags",
        "--saved_model_tags",
        "tags",
        metavar="A,B",
        callback=comma_separated,
        help="Which graph of a SavedModel.",
    ),
    _flag("mixed_precision", click.Choice(["bfloat16"]), None, "As --precision."),
    *NUMERICS,
    PLUGIN,
    ALLOW_FILES,
    *(_flag(name, kind) for name, kind in _WITHOUT_EFFECT.items()),
    *(_flag(name, kind) for name, (kind, _) in _LACKING.items()),
    click.version_option(package_name="headrace"),
)


def _with_options(function: Any) -> Any:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


@click.command(cls=_Command)
@_with_options
def command(**flags: Any) -> None:
    """Serve a model over REST and gRPC, as TensorFlow Serving does.

    MODEL is a model, an archive, or a folder of numbered versions.
    """
    for name, (_, lack) in _LACKING.items():
        if flags[name]:
            raise click.UsageError(f"--{name}: headrace {lack}")
    unused = [name for name in (*_WITHOUT_EFFECT, *_LACKING) if flags.pop(name) is not None]
    options = _options(**flags)
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise UnimplementedError("serving needs more packages: pip install 'headrace[serve]'")
    from headrace.serving.server import serve
    from headrace.serving.status import log

    logging.basicConfig(format="%(asctime)s %(levelname).1s %(message)s")
    log.setLevel(logging.INFO)
    for name in unused:
        log.info("--%s has no effect in headrace", name)
    serve(options, say)


def _options(
    *,
    tags: Sequence[str] | None,
    plugins: Sequence[Path],
    threads: int | None,
    exact: bool,
    precision: str,
    mixed_precision: str | None,
    allow_files: Sequence[Path],
    enable_model_warmup: bool,
    num_request_iterations_for_warmup: int,
    enable_signature_method_name_check: bool,
    rest_api_port: int | None,
    rest_api_num_threads: int,
    grpc_max_threads: int,
    **flags: Any,
) -> Options:
    if bool(flags["model"]) == bool(flags["model_base_path"] or flags["model_config_file"]):
        raise click.UsageError("give MODEL, or else --model_base_path or --model_config_file")
    if flags["batching_parameters_file"] and not flags["enable_batching"]:
        raise click.UsageError("--batching_parameters_file needs --enable_batching")
    if mixed_precision and precision not in ("float32", mixed_precision):
        raise click.UsageError("--mixed_precision contradicts --precision")
    if rest_api_port is None:  # TLS does not cover it, so nobody who wants TLS gets it unasked
        rest_api_port = 8501 if flags["model"] and not flags["ssl_config_file"] else 0
    if rest_api_port == flags["port"] and (rest_api_port or not flags["grpc_socket_path"]):
        raise click.UsageError("--port and --rest_api_port must differ")
    loading = Loading(
        tags,
        plugins,
        threads or None,
        exact,
        mixed_precision or precision,
        allow_files,
        max(num_request_iterations_for_warmup, 1) if enable_model_warmup else 0,
        enable_signature_method_name_check,
    )
    calls = max(rest_api_num_threads, grpc_max_threads) or None
    return Options(loading, rest_api_port=rest_api_port, concurrent_calls=calls, **flags)
