"""Puts `headrace serve` under load, on loopback. It needs the extra `serve`, and Linux.

rate MODEL   requests a second under wrk, beside the same HTTP stack with a constant reply
soak MODEL   good and bad requests while versions change: none may be lost, and memory stays flat
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import multiprocessing
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import uvicorn

import headrace
from headrace.serving.server import http_config

_HOST, _PATH = "127.0.0.1", "/v1/models/m"
_CLIENTS, _ROUNDS, _PATIENCE_SECONDS = 4, 3, 120


def free_port() -> int:
    with socket.create_server((_HOST, 0)) as probe:
        return probe.getsockname()[1]


def wait_for(port: int) -> None:
    end = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < end:
        with contextlib.suppress(OSError), socket.create_connection((_HOST, port)):
            return
        time.sleep(0.1)
    raise SystemExit("the server did not start")


@contextlib.contextmanager
def server(model: Path) -> Iterator[tuple[int, int]]:
    """Its port and its process id."""
    port = free_port()
    flags = "--model_name=m", "--port=0", f"--rest_api_port={port}"
    command = sys.executable, "-m", "headrace", "serve", model, *flags
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(port)
            yield port, process.pid
        finally:
            process.terminate()


def request_for(model: Path) -> dict[str, Any]:
    """One row of random floats."""
    random = np.random.default_rng(0)
    inputs = headrace.load(model).signatures["serving_default"].inputs
    shapes = {key: [n or 1 for n in x.shape] for key, x in inputs.items()}
    return {key: random.normal(size=shape).round(6).tolist() for key, shape in shapes.items()}


def _reply_with_a_constant(port: int) -> None:
    async def application(_: Any, receive: Any, send: Any) -> None:
        while (await receive()).get("more_body"):
            pass
        headers = [(b"content-type", b"application/json"), (b"content-length", b"2")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"{}"})

    config = http_config(application)
    config.host, config.port = _HOST, port
    uvicorn.Server(config).run()


def _wrk(port: int, script: Path) -> float:
    command = "wrk", "-t1", "-c32", "-d4s", "-s", script, f"http://{_HOST}:{port}{_PATH}:predict"
    report = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    if "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(report)
    return float(re.findall(r"Requests/sec:\s*(\S+)", report)[0])


def rate(model: Path, scratch: Path) -> None:
    body = json.dumps({"inputs": request_for(model)})
    (script := scratch / "post.lua").write_text(f'wrk.method = "POST"\nwrk.body = [=[{body}]=]\n')
    context, bare = multiprocessing.get_context("spawn"), free_port()
    context.Process(target=_reply_with_a_constant, args=(bare,), daemon=True).start()
    with server(model) as (port, _):
        wait_for(bare)
        rounds = [(_wrk(bare, script), _wrk(port, script)) for _ in range(_ROUNDS)]
    constant, ours = map(statistics.median, zip(*rounds))
    print(f"Requests a second: constant {constant:.0f}, model {ours:.0f} ({ours / constant:.2f}x)")


def _ask(link: http.client.HTTPConnection, path: str, body: str | None) -> tuple[int, Any]:
    link.request("GET" if body is None else "POST", path, body)
    reply = link.getresponse()
    return reply.status, json.loads(reply.read())


def soak(model: Path, scratch: Path, requests: int, versions: int) -> None:
    """Each change of version happens under load, which lasts until that version serves."""
    inputs = request_for(model)
    expected, good = headrace.load(model)(**inputs), json.dumps({"inputs": inputs})
    kinds = [(f"{_PATH}:predict", good, 200)] * 6 + [
        (f"{_PATH}:predict", good[:-9], 400),
        (f"{_PATH}:predict", json.dumps({"inputs": {key: ["text"] for key in inputs}}), 400),
        (f"{_PATH}:predict", json.dumps({"inputs": inputs, "signature_name": "none"}), 400),
        (f"{_PATH}/versions/999:predict", good, 404),
    ]

    def client(port: int, version: int) -> collections.Counter[str]:
        seen = collections.Counter[str]()
        link = http.client.HTTPConnection(_HOST, port, timeout=_PATIENCE_SECONDS)
        for rounds in itertools.count(1):
            for path, body, status in kinds:
                got, reply = _ask(link, path, body)
                if got == status == 200:
                    outputs = reply["outputs"]
                    for key, want in expected.items():
                        x = outputs[key] if isinstance(outputs, dict) else outputs
                        np.testing.assert_allclose(x, want, rtol=1e-5, atol=1e-6)
                seen["right" if got == status else f"{got} for {status}"] += 1
            if rounds * len(kinds) * _CLIENTS * versions >= requests:
                states = _ask(link, _PATH, None)[1]["model_version_status"]
                if [x["version"] for x in states if x["state"] != "END"] == [str(version)]:
                    break
        link.close()
        return seen

    total = collections.Counter[str]()
    shutil.copytree(model, scratch / "1")
    with server(scratch) as (port, process), ThreadPoolExecutor(_CLIENTS) as pool:
        for version in range(2, versions + 2):
            shutil.copytree(model, scratch / str(version))
            total += sum(pool.map(client, [port] * _CLIENTS, [version] * _CLIENTS), total - total)
            resident = Path(f"/proc/{process}/status").read_text().split("VmRSS:")[1].split()[0]
            print(f"version {version}: {dict(total)}, {int(resident) / 1024:.1f} MB", flush=True)
    if set(total) != {"right"}:
        raise SystemExit("some requests got another status than they should")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["rate", "soak"])
    parser.add_argument("model", type=Path, help="a SavedModel that takes floats")
    parser.add_argument("--requests", type=int, default=100_000, help="at least so many")
    parser.add_argument("--versions", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.task == "rate":
            rate(arguments.model, Path(scratch))
        else:
            soak(arguments.model, Path(scratch), arguments.requests, arguments.versions)


if __name__ == "__main__":
    main()
