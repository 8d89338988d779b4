"""Starts the two transports in one event loop, and stops them when it is told to."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import signal
import socket
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from urllib.parse import quote

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from headrace.errors import FailedPreconditionError, InvalidArgumentError
from headrace.formats.filesystem.temporary import TemporaryFolder
from headrace.platforms import system
from headrace.serving import config, rest, rpc
from headrace.serving.loader import writable_cache
from headrace.serving.options import Options
from headrace.serving.service import Service
from headrace.serving.status import log
from headrace.serving.transport import HttpProtocol
from headrace.serving.versions import ServedModel

Stop = Callable[[], Awaitable[None]]
"""Takes no more requests, and returns when those in hand are answered."""

GRACE_SECONDS = 60

_KEEP_ALIVE_SECONDS = 650  # longer than load balancers keep a connection idle
_MAX_INLINE_EXAMPLE = 400


def serve(options: Options, say: Callable[[str], None]) -> None:
    """Until SIGTERM or Ctrl-C. `say` is told where to reach it."""
    # A float too large for its type becomes infinite, as in TensorFlow Serving.
    warnings.filterwarnings("ignore", "overflow encountered in cast")
    gc.freeze()  # freeing a version collects garbage, and requests wait for that
    scratch = TemporaryFolder(prefix="headrace-serve-")
    new_loop = uvicorn.Config("", log_config=None).get_loop_factory()
    with writable_cache(scratch.path), asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(_serve(options, scratch.path, say))
    scratch.release()


async def _serve(options: Options, scratch: Path, say: Callable[[str], None]) -> None:
    models, metrics_path = config.first_models(options), config.metrics_path(options)
    tls = config.read_tls(options.ssl_config_file) if options.ssl_config_file else None
    batching = None
    if options.enable_batching:
        batching = config.read_batching(options.batching_parameters_file)
    service, channel_arguments = Service(options, batching), _channel_arguments(options)
    async with contextlib.AsyncExitStack() as stack:
        stopping = stack.enter_context(_stop_signal())
        stack.callback(service.runner.close)
        stack.push_async_callback(service.manager.stop)
        # As with TensorFlow Serving, a port that is open means that the models are ready.
        start = asyncio.create_task(service.manager.start(models))
        stopping.add_done_callback(lambda _: start.cancel())
        await asyncio.wait([start])
        if start.cancelled():
            return
        start.result()
        transports = []
        if options.port or options.grpc_socket_path:
            transports.append(_grpc(service, tls, channel_arguments, say))
        if options.rest_api_port:
            transports.append(_rest(service, metrics_path, say))
        stops = [await stack.enter_async_context(each) for each in transports]
        if options.rest_api_port and tls:
            log.warning("TLS covers gRPC alone. REST is plain HTTP, as in TensorFlow Serving.")
        if options.rest_api_port and models:
            say(_curl_line(service.manager.models[models[0].name], options, scratch))
        await stopping
        log.info("Finishing the requests in hand")
        await asyncio.gather(*(stop() for stop in stops))


@contextlib.contextmanager
def _stop_signal() -> Iterator[asyncio.Future[None]]:
    """A second signal ends the process at once."""
    loop = asyncio.get_running_loop()
    stopping = loop.create_future()

    def handle(*_: object) -> None:
        for number in system.STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(stopping.set_result, None)

    before = {number: signal.signal(number, handle) for number in system.STOP_SIGNALS}
    try:
        yield stopping
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _channel_arguments(options: Options) -> list[tuple[str, int | str]]:
    arguments: dict[str, int | str] = {
        "grpc.max_receive_message_length": options.max_request_bytes,
        "grpc.so_reuseport": 0,  # or a second server would take the port too, without a word
    }
    for argument in filter(None, options.grpc_channel_arguments.split(",")):
        key, equals, value = argument.partition("=")
        if not equals:
            raise InvalidArgumentError(f"--grpc_channel_arguments takes key=value, not {key!r}")
        arguments[key] = int(value) if value.removeprefix("-").isdecimal() else value
    return list(arguments.items())


@contextlib.asynccontextmanager
async def _grpc(
    service: Service,
    tls: config.Tls | None,
    arguments: list[tuple[str, int | str]],
    say: Callable[[str], None],
) -> AsyncIterator[Stop]:
    options, checks = service.options, health.aio.HealthServicer()
    server = grpc.aio.server(handlers=rpc.Services(service).handlers(), options=arguments)
    if options.enable_grpc_healthcheck_service:
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        for name in "ModelService", "PredictionService":
            for spelling in name, f"{rpc.PACKAGE}.{name}":
                await checks.set(spelling, health_pb2.HealthCheckResponse.SERVING)
    addresses = [_address(options.host, options.port)] if options.port else []
    addresses += [f"unix:{options.grpc_socket_path}"] if options.grpc_socket_path else []
    for address in addresses:
        try:
            if tls:
                key, certificate, authority = tls
                secret = grpc.ssl_server_credentials(
                    [(key, certificate)], authority, bool(authority)
                )
                server.add_secure_port(address, secret)
            else:
                server.add_insecure_port(address)
        except RuntimeError:
            causes = "it is in use or not this machine's" + ", or the key is not valid" * bool(tls)
            raise FailedPreconditionError(f"gRPC cannot listen on {address}: {causes}") from None
    await server.start()
    say(f"gRPC{' with TLS' * bool(tls)} on {' and '.join(addresses)}")

    async def stop() -> None:
        await checks.enter_graceful_shutdown()
        await server.stop(GRACE_SECONDS)

    try:
        yield stop
    finally:
        await server.stop(None)


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are for both transports


@contextlib.asynccontextmanager
async def _rest(
    service: Service, metrics_path: str | None, say: Callable[[str], None]
) -> AsyncIterator[Stop]:
    host, port = service.options.host, service.options.rest_api_port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(
            (host, port), family=family, backlog=2048, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        problem = f"REST cannot listen on {_address(host, port)}: {error.strerror}"
        raise FailedPreconditionError(problem) from None
    server = _HttpServer(http_config(rest.Application(service, metrics_path)))
    running = asyncio.create_task(server.serve([listener]))
    say(f"REST on http://{_address(host, port)}")

    async def stop() -> None:
        server.should_exit = True
        await running

    try:
        yield stop
    finally:
        await stop()


def http_config(application: Callable[..., Awaitable[None]]) -> uvicorn.Config:
    return uvicorn.Config(
        application,
        interface="asgi3",
        http=HttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )


def _curl_line(model: ServedModel, options: Options, scratch: Path) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
    url = f"http://{_address(host, options.rest_api_port)}/v1/models/{quote(model.config.name, '')}"
    if (body := model.example) is None:
        return system.shell_line("curl", [f"{url}/metadata"])
    if len(body) > _MAX_INLINE_EXAMPLE or not system.is_quotable(body.decode("latin-1")):
        (file := scratch / "request.json").write_bytes(body)
        return system.shell_line("curl", ["-d", f"@{file}", f"{url}:predict"])
    return system.shell_line("curl", ["-d", body.decode(), f"{url}:predict"])
