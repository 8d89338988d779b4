"""Starts `headrace serve` on loopback, and talks to it with real HTTP and gRPC clients.

TensorFlow is imported late, so that the tests for Windows can do without it.
"""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time

import grpc

from headrace.formats import serving as messages

HOST = "127.0.0.1"
PATIENCE_SECONDS = 180


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition):
    end = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return result


def command(*flags):
    return [sys.executable, "-m", "headrace", "serve", *map(str, flags)]


class Server:
    def __init__(self, *flags):
        self.port, self.rest_port = free_port(), free_port()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - __exit__ closes it
        ports = f"--port={self.port}", f"--rest_api_port={self.rest_port}"
        self.process = subprocess.Popen(command(*ports, *flags), stdout=self._log, stderr=self._log)
        self.channel = grpc.insecure_channel(f"{HOST}:{self.port}")

    def __enter__(self):
        try:
            eventually(self._is_listening)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.channel.close()
        self.process.terminate()
        try:
            self.process.wait(PATIENCE_SECONDS)
        finally:
            self.process.kill()
            self._log.close()

    def _is_listening(self):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(OSError), socket.create_connection((HOST, self.rest_port)):
            return True

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read().decode()

    def connection(self):
        link = http.client.HTTPConnection(HOST, self.rest_port, timeout=PATIENCE_SECONDS)
        return contextlib.closing(link)

    def http(self, path, body=None, **headers):
        with self.connection() as link:
            named = {key.replace("_", "-"): value for key, value in headers.items()}
            link.request("GET" if body is None else "POST", path, body, named)
            reply = link.getresponse()
            return reply.status, reply.read()

    def rest(self, path, body=None, **headers):
        is_raw = body is None or isinstance(body, bytes)
        status, text = self.http(
            f"/v1/models/{path}", body if is_raw else json.dumps(body), **headers
        )
        return status, json.loads(text)

    def states(self, name="m"):
        listed = self.rest(name)[1].get("model_version_status", [])
        return {int(each["version"]): each["state"] for each in listed}

    def metric(self, start):
        lines = self.http("/monitoring/prometheus/metrics")[1].decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(start))

    def rpc(self, method, request, reply_name, timeout=PATIENCE_SECONDS, channel=None):
        service = "Model" if "Status" in method or "Reload" in method else "Prediction"
        call = (channel or self.channel).unary_unary(
            f"/tensorflow.serving.{service}Service/{method}"
        )
        data = request if isinstance(request, bytes) else request.SerializeToString()
        return messages.parse_binary(reply_name, call(data, timeout))

    def predict(self, request, **options):
        import tensorflow as tf

        outputs = self.rpc("Predict", request, "PredictResponse", **options).outputs
        template = tf.make_tensor_proto(0)
        return {key: tf.make_ndarray(template.FromString(x)) for key, x in outputs.items()}


def predict_request(inputs, output_filter=(), **spec):
    import tensorflow as tf

    request = messages.new("PredictRequest", model_spec={"name": "m"} | spec)
    request.output_filter.extend(output_filter)
    for key, value in inputs.items():
        request.inputs[key].ParseFromString(tf.make_tensor_proto(value).SerializeToString())
    return request


def code_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def save_model(path, offset):
    """Its signatures add `offset`, take tf.Examples, look rows up, and loop."""
    import tensorflow as tf

    module = tf.Module()
    module.offset = tf.Variable(float(offset))

    def parsed(inputs):
        return tf.io.parse_example(inputs, {"x": tf.io.FixedLenFeature([], tf.float32)})["x"]

    def classify(inputs):
        scores = parsed(inputs)[:, None] * [1, -1]
        return {"scores": scores, "classes": tf.broadcast_to([b"up", b"down"], tf.shape(scores))}

    def count(n):
        return {"y": tf.while_loop(lambda i: i < n[0], lambda i: [tf.cos(i)], [0.0])[0]}

    x, inputs = tf.TensorSpec([None, 2], name="x"), tf.TensorSpec([None], tf.string, "inputs")
    signatures = {
        "serving_default": (
            lambda x, tag: {"y": x + module.offset, "tag_bytes": tag},
            *(x, tf.TensorSpec([None], tf.string, "tag")),
        ),
        "classify": (classify, inputs),
        "regress": (lambda inputs: {"outputs": parsed(inputs) + module.offset}, inputs),
        "look_up": (
            lambda i: {"y": tf.gather(tf.range(99) * 2, i)},
            tf.TensorSpec([None], "int32"),
        ),
        "centre": (lambda x: {"y": x - tf.reduce_mean(x, 0)}, x),
        "count": (count, tf.TensorSpec([1], name="n")),
    }
    traced = {
        name: tf.function(function, autograph=False).get_concrete_function(*specs)
        for name, (function, *specs) in signatures.items()
    }
    tf.saved_model.save(module, str(path), traced)
    return path
