"""The REST interface, as an ASGI application."""

from __future__ import annotations

import asyncio
import functools
import gzip
import io
import re
import zlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from headrace.errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from headrace.formats import serving as messages
from headrace.serving import inference, json_replies, json_requests, metrics
from headrace.serving.manager import Choice
from headrace.serving.servable import Servable
from headrace.serving.service import SMALL_BYTES, Service, Visit
from headrace.serving.status import Status, quoted
from headrace.serving.versions import Version

Event = Mapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Any], Awaitable[None]]

_MODEL = r"(?i)/v1/models/([^/:]+)(?:/versions/([0-9]{1,19})|/labels/([^/:]+))?"
_PATHS = {
    "POST": re.compile(_MODEL + r":((?-i:classify|regress|predict))"),
    "GET": re.compile(_MODEL + r"(?:/(metadata))?"),
}
_MAX_PATH_BYTES = 4096
_INFLATED_CHUNK = 1 << 22
_JSON = [(b"content-type", b"application/json")]
_METRICS = [(b"content-type", b"text/plain; version=0.0.4; charset=utf-8")]
_CORS = [
    (b"access-control-allow-origin", b"*"),
    (b"access-control-allow-methods", b"POST, GET"),
    (b"access-control-allow-headers", b"Content-Type"),
]


class _Route(NamedTuple):
    model: str
    choice: Choice
    action: str


@functools.lru_cache(1024)
def _route(method: str, raw_path: bytes) -> _Route:
    path = raw_path.decode("latin-1")
    if len(path) <= _MAX_PATH_BYTES and method in _PATHS:
        if found := _PATHS[method].fullmatch(path):
            name, version, label, action = found.groups("")
            choice = int(version) if version else unquote(label) or None
            return _Route(unquote(name), choice, action.lower())
        if (method, path.lower()) == ("GET", "/v1/models"):
            raise InvalidArgumentError("Missing model name in request.")
    if not path.lower().startswith("/v1/"):
        raise NotFoundError(f"Not found: {quoted(path)}")
    raise InvalidArgumentError(f"Malformed request: {quoted(method)} {quoted(path)}")


class _Watch:
    """Cancels a request whose time is up, or whose client has left.

    It sets itself up only once the request has to wait, which one for a small model never does.
    """

    reason: Error | None = None
    _timer: asyncio.Handle | None = None
    _listener: asyncio.Future[Event] | None = None
    _has_body = _is_set_up = False

    def __init__(self, loop: asyncio.AbstractEventLoop, receive: Receive) -> None:
        self._receive, self._task = receive, asyncio.current_task(loop)

    def set_up(self, seconds: float) -> None:
        if not self._task:
            return
        self._is_set_up = True
        if seconds > 0:
            late = DeadlineExceededError("The request ran past --rest_api_timeout_in_ms")
            self._timer = self._task.get_loop().call_later(seconds, self._cancel, late)
        if self._has_body:
            self.note_body()

    def note_body(self) -> None:
        """All that can still be received is that the client has left."""
        self._has_body = True
        if self._is_set_up:
            self._listener = asyncio.ensure_future(self._receive())
            self._listener.add_done_callback(lambda _: self._cancel(_client_left()))

    def _cancel(self, reason: Error) -> None:
        if self._task and not self.reason:
            self.reason = reason
            self._task.cancel()

    def stop(self) -> None:
        self._task = None
        if self._timer:
            self._timer.cancel()
        if self._listener:
            self._listener.cancel()


def _client_left() -> Error:
    return CancelledError("The client has left")


class Application:
    def __init__(self, service: Service, metrics_path: str | None) -> None:
        self._service, self._metrics_path = service, metrics_path
        self._loop = asyncio.get_running_loop()
        self._seconds = service.options.rest_api_timeout_in_ms / 1000
        self._new_watches: list[_Watch] = []
        self._cors = _CORS if service.options.rest_api_enable_cors_support else []

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        status, headers, method = 200, _JSON, scope["method"]
        try:
            if method == "POST":
                body = await self._post(_route(method, scope["raw_path"]), scope, receive)
            elif scope["path"] == self._metrics_path:
                body, headers = metrics.page(), _METRICS
            elif method == "OPTIONS":
                body = _preflight(scope)
            else:
                body = self._get(_route(method, scope["raw_path"]))
        except Exception as error:
            failure = Status(error)
            status, body = failure.http, json_replies.report({"error": failure.message}, 4)
        headers = [*headers, *self._cors, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _get(self, route: _Route) -> bytes:
        with Visit(self._service, "", "REST", route.model) as visit:
            if route.action == "metadata":
                return _metadata(visit.open(route.model, route.choice))
            versions = self._service.manager.status(route.model, route.choice)
            return json_replies.report({"model_version_status": [*map(_status, versions)]})

    async def _post(self, route: _Route, scope: Event, receive: Receive) -> bytes:
        name, choice, action = route
        with Visit(self._service, action, "REST", name) as visit:
            if not self._new_watches:
                self._loop.call_soon(self._set_up_watches)
            self._new_watches.append(watch := _Watch(self._loop, receive))
            try:
                encoding = b""
                for header, value in scope["headers"]:
                    if header == b"content-length" and len(value) > 5:  # refuse it before it comes
                        visit.require_fits(int(value))
                    elif header == b"content-encoding":
                        encoding = value.lower()
                event = await receive()
                if event.get("more_body", True):
                    body = await _rest_of_body(event, receive, visit)
                else:
                    visit.hold(len(body := event["body"]))
                watch.note_body()
                if encoding:
                    body = await self._decoded(body, encoding, visit)
                servable = visit.open(name, choice)
                if action == "predict":
                    return await self._predict(servable, body, visit)
                return await self._examples(servable, body, visit, action)
            except asyncio.CancelledError:
                if watch.reason:
                    raise watch.reason from None
                raise
            finally:
                watch.stop()

    def _set_up_watches(self) -> None:
        watches, self._new_watches = self._new_watches, []
        for watch in watches:
            watch.set_up(self._seconds)

    async def _decoded(self, body: bytes, encoding: bytes, visit: Visit) -> bytes:
        if encoding == b"identity":
            return body
        if b"gzip" not in encoding:
            raise InvalidArgumentError("The only Content-Encoding is gzip")
        chunks, size, file = [], 0, gzip.GzipFile(fileobj=io.BytesIO(body))
        try:
            while chunk := await self._service.runner.in_thread(file.read, _INFLATED_CHUNK):
                visit.hold(size := size + len(chunk))
                chunks.append(chunk)
        except (OSError, EOFError, zlib.error):
            raise InvalidArgumentError("Failed to uncompress the gzipped body") from None
        return b"".join(chunks)

    async def _predict(self, servable: Servable, body: bytes, visit: Visit) -> bytes:
        runner = self._service.runner
        if len(body) <= SMALL_BYTES:
            endpoint, arrays, by_row = json_requests.read_predict(servable, body)
        else:
            request = await runner.in_thread(json_requests.read_predict, servable, body)
            endpoint, arrays, by_row = request
        results = await visit.run(endpoint, arrays, "Predict")
        outputs = dict(zip(endpoint.outputs, results))
        if sum([x.nbytes for x in results]) <= SMALL_BYTES:
            return json_replies.predictions(outputs, by_row)
        return await runner.in_thread(json_replies.predictions, outputs, by_row)

    async def _examples(self, servable: Servable, body: bytes, visit: Visit, action: str) -> bytes:
        by_size = self._service.by_size
        signature, rows, context = await by_size(len(body), json_requests.read_examples, body)
        visit.hold(len(body) + len(rows) * len(context))
        examples = inference.serialized_examples(rows, context)
        method = inference.CLASSIFY if action == "classify" else inference.REGRESS
        job = inference.examples_job(servable, signature, method, examples)
        results = await visit.run(job.endpoint, job.arrays, action.title())
        visit.count_examples(len(examples))
        if action == "regress":
            return json_replies.regressions(inference.regressions(job, results))
        classes, scores = inference.classes_and_scores(job, results)
        return await by_size(classes.nbytes, json_replies.classifications, classes, scores)


async def _rest_of_body(event: Event, receive: Receive, visit: Visit) -> bytes:
    chunks, size = [], 0
    while event["type"] == "http.request":
        chunks.append(event["body"])
        visit.hold(size := size + len(chunks[-1]))
        if not event["more_body"]:
            return b"".join(chunks)
        event = await receive()
    raise _client_left()


def _preflight(scope: Event) -> bytes:
    if not re.match(rb"https?://", dict(scope["headers"]).get(b"origin", b"")):
        raise FailedPreconditionError("Origin header is missing in CORS preflight")
    return b""


def _status(version: Version) -> dict[str, Any]:
    status = {"error_code": version.code.name, "error_message": version.message}
    return {"version": str(version.number), "state": version.state.name, "status": status}


def _metadata(servable: Servable) -> bytes:
    spec = {"name": servable.name, "signature_name": "", "version": str(servable.version)}
    signatures = messages.as_json(messages.parse_binary("SignatureDefMap", servable.metadata))
    return json_replies.report({"model_spec": spec, "metadata": {"signature_def": signatures}})
