"""One server, as TensorFlow Serving's clients use it."""

import gzip
import json
import math
import random
import shlex
import socket
from pathlib import Path

import manual
import numpy as np
import pytest
import tensorflow as tf
from damage import mutated
from grpc_health.v1 import health_pb2, health_pb2_grpc
from servers import HOST, Server, code_of, eventually, predict_request

from headrace.formats import serving as messages

COLUMNS = {"inputs": {"x": [[1, 2]], "tag": ["a"]}}
ANSWER = 200, {"outputs": {"y": [[2, 3]], "tag_bytes": [{"b64": "YQ=="}]}}
TENSORS = {"x": np.float32([[1, 2]]), "tag": [b"a"]}
FOREVER = {"signature_name": "count", "inputs": [math.inf]}


@pytest.fixture(scope="module")
def server(publish, tmp_path_factory):
    publish(base := tmp_path_factory.mktemp("base"), 1)
    with Server(base, "--model_name=m", "--max_request_bytes=1000000") as running:
        yield running


def test_rows_and_columns(server):
    rows = [{"x": [1, math.inf], "tag": "é"}, {"x": [-math.inf, 0.25], "tag": {"b64": "/w=="}}]
    predictions = [
        {"y": [2, math.inf], "tag_bytes": {"b64": "w6k="}},
        {"y": [-math.inf, 1.25], "tag_bytes": {"b64": "/w=="}},
    ]
    assert server.rest("m:predict", {"instances": rows}) == (200, {"predictions": predictions})
    assert (
        server.rest("m:predict", COLUMNS) == server.rest("m/versions/1:predict", COLUMNS) == ANSWER
    )
    bare = {"signature_name": "look_up", "instances": [3, 4]}
    assert server.rest("m:predict", bare) == (200, {"predictions": [6, 8]})
    reply = server.rest("m:predict", {"inputs": {"x": [[math.nan, 0]], "tag": [""]}})[1]
    assert math.isnan(reply["outputs"]["y"][0][0])


def test_gzip_and_a_byte_order_mark(server):
    body = json.dumps(COLUMNS).encode()
    assert server.rest("m:predict", gzip.compress(body), content_encoding="gzip") == ANSWER
    assert server.rest("m:predict", b"\xef\xbb\xbf" + body) == ANSWER


def test_the_printed_request_works(server):
    line = eventually(lambda: [x for x in server.log.splitlines() if x.startswith("curl")])[0]
    _, _, body, url = shlex.split(line)
    assert url == f"http://{HOST}:{server.rest_port}/v1/models/m:predict"
    assert server.rest("m:predict", body.encode())[0] == 200


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [[name, *arguments]], _ = manual.examples("serving.md", tmp_path)
    with Server(*arguments) as digits:
        status, reply = digits.rest("model:predict", {"instances": [[[0] * 8] * 8]})
    assert (name, status) == ("serve", 200)
    assert "digit" in reply["predictions"][0]


def test_declared_shapes_are_not_enforced(server):
    reply = server.rest("m:predict", {"inputs": {"x": [1, 2, 3], "tag": "a"}})[1]
    assert reply["outputs"]["y"] == [2, 3, 4]


def test_open_sizes_need_no_compiling(server):
    before = server.metric("headrace_compiles_total")
    for rows in 0, 1, 2, 7, 300:
        tensors = {"x": np.ones((rows, 2), "f"), "tag": [b""] * (rows + 1)}
        assert server.predict(predict_request(tensors))["y"].shape == (rows, 2)
    assert server.metric("headrace_compiles_total") == before > 0


def test_examples_over_rest(server):
    examples = {"context": {"x": 5.0}, "examples": [{"x": 2.0}, {"other": "a"}]}
    assert server.rest("m:regress", examples | {"signature_name": "regress"})[1] == {
        "results": [3, 6]
    }
    assert server.rest("m:classify", examples | {"signature_name": "classify"})[1] == {
        "results": [[["up", 2], ["down", -2]], [["up", 5], ["down", -5]]]
    }


def test_examples_over_grpc(server):
    example = tf.train.Example(features={"feature": {"x": {"float_list": {"value": [2]}}}})
    given = {"example_list": {"examples": [example.SerializeToString()]}}
    specs = {name: {"name": "m", "signature_name": name} for name in ("classify", "regress")}
    alone = []
    for name, reply in ("classify", "ClassificationResponse"), ("regress", "RegressionResponse"):
        request = messages.new("ExamplesRequest", model_spec=specs[name], input=given)
        alone.append(server.rpc(name.title(), request, reply).result)
    assert [(x.label, x.score) for x in alone[0].classifications[0].classes] == [
        (b"up", 2),
        (b"down", -2),
    ]
    assert alone[1].regressions[0].value == 3
    tasks = [{"model_spec": x, "method_name": f"tensorflow/serving/{k}"} for k, x in specs.items()]
    request = messages.new("MultiInferenceRequest", tasks=tasks, input=given)
    first, second = server.rpc("MultiInference", request, "MultiInferenceResponse").results
    assert [first.classification_result, second.regression_result] == alone


def test_predict_over_grpc(server):
    outputs = server.predict(predict_request(TENSORS))
    assert {key: x.tolist() for key, x in outputs.items()} == {"y": [[2, 3]], "tag_bytes": [b"a"]}
    assert list(server.predict(predict_request(TENSORS, ["y"]))) == ["y"]


def test_status_metadata_health_and_metrics(server):
    assert server.states() == {1: "AVAILABLE"}
    signatures = server.rest("m/metadata")[1]["metadata"]["signature_def"]["signature_def"]
    assert signatures["serving_default"]["inputs"]["x"]["dtype"] == "DT_FLOAT"
    request = messages.new("GetModelStatusRequest", model_spec={"name": "m"})
    [status] = server.rpc("GetModelStatus", request, "GetModelStatusResponse").model_version_status
    assert (status.version, status.state) == (1, 30)
    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    before = server.metric(
        counter := ':tensorflow:serving:request_count{model_name="m",status="OK"}'
    )
    server.rest("m:predict", COLUMNS)
    assert server.metric(counter) == before + 1


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("other:predict", COLUMNS, 404),
        ("m/versions/9:predict", COLUMNS, 404),
        ("m/labels/none:predict", COLUMNS, 400),
        ("m:guess", COLUMNS, 400),
        ("m:predict", b'{"instances": [', 400),
        ("m:predict", b"", 400),
        ("m:predict", {"inputs": {"x": [[1, 2], [3]], "tag": ["a", "b"]}}, 400),
        ("m:predict", {"inputs": {"x": [[1, [2]]], "tag": ["a"]}}, 400),
        ("m:predict", {"inputs": {"x": [["1", 2]], "tag": ["a"]}}, 400),
        ("m:predict", {"inputs": {"x": [[1, 2]]}}, 400),
        ("m:predict", {"signature_name": "look_up", "inputs": [2**31]}, 400),
        ("m:predict", {"signature_name": "look_up", "inputs": [99]}, 400),
        pytest.param("m:predict", b'{"inputs":' + b"[" * 100_000, 400, id="nested"),
        ("m:classify", {"examples": []}, 400),
    ],
)
def test_bad_requests_over_rest(server, path, body, status):
    got, reply = server.rest(path, body)
    assert (got, list(reply)) == (status, ["error"])


def test_bad_requests_over_grpc(server):
    huge = predict_request(TENSORS)
    huge.inputs["x"].tensor_shape.dim[0].size = 2**40
    requests = [
        (predict_request(TENSORS, name="other"), "NOT_FOUND"),
        (predict_request(TENSORS, signature_name="none"), "FAILED_PRECONDITION"),
        (predict_request({"x": TENSORS["x"]}), "INVALID_ARGUMENT"),
        (predict_request(TENSORS | {"x": [[1, 2]]}), "INVALID_ARGUMENT"),
        (predict_request(TENSORS, ["z"]), "INVALID_ARGUMENT"),
        (huge, "RESOURCE_EXHAUSTED"),
        (b"\xff", "INVALID_ARGUMENT"),
    ]
    assert [code_of(server.predict, x) for x, _ in requests] == [code for _, code in requests]


def test_sizes_past_the_limit(server):
    assert server.rest("m:predict", b"{}", content_length=str(2**40))[0] == 413
    assert server.rest("m:predict", gzip.compress(b" " * 10**8), content_encoding="gzip")[0] == 413


def test_damaged_requests_are_the_clients_fault(server):
    rng, message = random.Random(0), predict_request(TENSORS).SerializeToString()
    bodies = [json.dumps(x).encode() for x in (COLUMNS, {"instances": [{"x": [1, 2], "tag": "a"}]})]
    statuses = {server.rest("m:predict", mutated(rng.choice(bodies), rng))[0] for _ in range(400)}
    assert statuses == {200, 400}
    assert "INTERNAL" not in {code_of(server.predict, mutated(message, rng)) for _ in range(400)}


def test_a_clients_text_reaches_no_label_and_no_log(server):
    assert server.rest("%22%7D%0Aforged%201:predict", COLUMNS)[0] == 404
    assert b"forged" not in server.http("/monitoring/prometheus/metrics")[1]
    assert "\nforged" not in server.log


def test_a_deadline_or_a_client_that_leaves_ends_its_call(server):
    def running():
        return server.metric('headrace_queue_length{queue="calls"}')

    request = predict_request({"n": np.float32([np.inf])}, signature_name="count")
    assert code_of(server.predict, request, timeout=0.3) == "DEADLINE_EXCEEDED"
    with server.connection() as link:
        link.request("POST", "/v1/models/m:predict", json.dumps(FOREVER))
        eventually(running)
    eventually(lambda: not running())
    tasks = Path(f"/proc/{server.process.pid}/task")
    eventually(lambda: all(") R " not in x.read_text() for x in tasks.glob("*/stat")))


def test_it_listens_on_loopback_alone(server):
    for port in server.port, server.rest_port:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))


def test_a_reload_cannot_leave_the_servers_folders(server, publish, tmp_path):
    publish(tmp_path, 1)
    listed = {"model_config_list": {"config": [{"name": "m", "base_path": str(tmp_path)}]}}
    request = messages.new("ReloadConfigRequest", config=listed)
    code = code_of(server.rpc, "HandleReloadConfigRequest", request, "ReloadConfigResponse")
    assert (code, server.rest("m:predict", COLUMNS)) == ("PERMISSION_DENIED", ANSWER)
