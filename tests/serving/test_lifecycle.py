"""Flags, config files, changes of version, batching and stopping."""

import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorflow as tf
from servers import Server, code_of, command, eventually, predict_request

from headrace.formats import serving as messages

TENSORS = {"x": np.float32([[0, 0]]), "tag": [b""]}


def offset(server, path="m"):
    status, reply = server.rest(f"{path}:predict", {"inputs": {"x": [[0, 0]], "tag": [""]}})
    return reply["outputs"]["y"][0][0] if status == 200 else reply


def errors(server):
    listed = server.rest("m")[1]["model_version_status"]
    return {int(x["version"]) for x in listed if x["status"]["error_code"] != "OK"}


def test_versions_change_under_load_and_a_broken_one_waits(publish, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", "off")
    publish(base := tmp_path / "base", 1)
    whole, done = publish(tmp_path, 3), threading.Event()
    with (
        Server("--model_name=m", f"--model_base_path={base}") as server,
        ThreadPoolExecutor() as pool,
    ):
        load = pool.submit(
            lambda: {str(offset(server)) for _ in iter(lambda: done.wait(0.01), True)}
        )
        try:
            publish(base, 2)
            eventually(lambda: server.states() == {1: "END", 2: "AVAILABLE"})
            shutil.copytree(whole, base / "3", ignore=shutil.ignore_patterns("variables.*"))
            eventually(lambda: errors(server) == {3})
            assert offset(server) == 2
            shutil.copytree(whole, base / "3", dirs_exist_ok=True)
            eventually(lambda: server.states()[3] == "AVAILABLE")
        finally:
            done.set()
        assert (load.result(), offset(server)) == ({"1.0", "2.0"}, 1)


def test_a_config_file_with_policies_and_labels(publish, tmp_path):
    def write(text):
        entry = f'name: "m" base_path: "{tmp_path}/base" model_platform: "tensorflow" {text}'
        (tmp_path / "new").write_text(f"\ufeffmodel_config_list {{\r\n config {{ {entry} }} }}")
        (tmp_path / "new").replace(tmp_path / "models.config")

    for version in 1, 2:
        publish(tmp_path / "base", version)
    write("model_version_policy { specific { versions: 1 } }")
    flags = (
        f"--model_config_file={tmp_path}/models.config",
        "--model_config_file_poll_wait_seconds=1",
    )
    with Server(*flags, "--tensorflow_inter_op_parallelism=4") as server:
        assert offset(server) == 1
        write("model_version_policy { all {} } version_labels { key: 'stable' value: 1 }")
        eventually(lambda: offset(server) == 2)
        write("no_such_field: 1")
        eventually(lambda: "The config stays as it was" in server.log)
        assert (offset(server, "m/labels/stable"), offset(server)) == (1, 2)
        assert server.log.count("--tensorflow_inter_op_parallelism has no effect") == 1


def test_a_failing_warm_up_request_keeps_a_version_out(publish, tmp_path):
    for version, tensors in (1, TENSORS), (2, {"z": 1}):
        (extra := publish(tmp_path, version) / "assets.extra").mkdir()
        log = messages.new("PredictionLog", predict_log={"request": predict_request(tensors)})
        with tf.io.TFRecordWriter(str(extra / "tf_serving_warmup_requests")) as writer:
            writer.write(log.SerializeToString())
    with Server(tmp_path, "--model_name=m") as server:
        assert (offset(server), errors(server)) == (1, {2})


def test_batches_give_each_client_its_own_rows(publish, tmp_path):
    publish(tmp_path / "base", 1)
    text = "max_batch_size { value: 16 } batch_timeout_micros { value: 50000 }"
    (tmp_path / "batching").write_text(text)
    flags = "--enable_batching", f"--batching_parameters_file={tmp_path}/batching"
    with (
        Server(tmp_path / "base", "--model_name=m", *flags) as server,
        ThreadPoolExecutor(8) as pool,
    ):

        def ask(signature, rows):
            reply = server.rest("m:predict", {"signature_name": signature, "instances": rows})[1]
            return reply.get("predictions")

        wanted = [[999] if i % 7 == 3 else [i, i // 2, 0][: 1 + i % 3] for i in range(80)]
        got = pool.map(ask, ["look_up"] * 80, wanted)
        assert list(got) == [None if 999 in rows else [2 * i for i in rows] for rows in wanted]
        assert 0 < server.metric("headrace_batch_size_count") < 60
        # Its rows depend on each other, so a batch would give a client something of the others.
        got = pool.map(ask, ["centre"] * 40, [[[i, 1], [i + 2, 1]] for i in range(40)])
        assert list(got) == [[[-1, 0], [1, 0]]] * 40
        assert ask("look_up", [0] * 17) is None


def test_a_full_queue_a_timeout_and_sigterm(publish, tmp_path):
    publish(tmp_path, 1)
    flags = "--model_name=m", "--rest_api_timeout_in_ms=4000", "--max_queued_requests=1"
    with Server(tmp_path, *flags) as server, server.connection() as link:
        body = json.dumps({"signature_name": "count", "inputs": [np.inf]})
        link.request("POST", "/v1/models/m:predict", body)
        eventually(lambda: server.metric('headrace_queue_length{queue="calls"}'))
        assert code_of(server.predict, predict_request(TENSORS)) == "UNAVAILABLE"
        server.process.terminate()
        assert (link.getresponse().status, server.process.wait(60)) == (504, 0)


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes a certificate")
def test_tls_with_client_certificates_on_a_unix_socket(publish, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key -out cert"
    subprocess.run(make.split(), check=True, capture_output=True)
    key, cert = ((tmp_path / name).read_bytes() for name in ("key", "cert"))
    config = messages.new(
        "SSLConfig", server_key=key, server_cert=cert, custom_ca=cert, client_verify=True
    )
    (tmp_path / "ssl").write_text(str(config))
    publish(tmp_path / "base", 1)
    with Server(
        "base", "--model_name=m", "--ssl_config_file=ssl", "--grpc_socket_path=s"
    ) as server:
        codes = [code_of(server.predict, request := predict_request(TENSORS))]
        for own in (), (key, cert):
            secret = grpc.ssl_channel_credentials(cert, *own)
            name = [("grpc.ssl_target_name_override", "localhost")]
            with grpc.secure_channel("unix:s", secret, name) as channel:
                codes.append(code_of(server.predict, request, channel=channel))
    assert codes == ["UNAVAILABLE", "UNAVAILABLE", "OK"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--model_base_path=.", "--use_alts_credentials"], "ALTS"),
        (["--model_base_path=.", "--prefer_tflite_model=true"], "LiteRT"),
        (["--model_base_path=gs://bucket/model"], "not a local path"),
        (["--model_config_file=none"], "none"),
        (["no_model"], "no_model"),
        ([], "give MODEL"),
    ],
)
def test_what_it_cannot_do_is_an_error(flags, said, tmp_path):
    done = subprocess.run(
        command(*flags), capture_output=True, text=True, cwd=tmp_path, timeout=120
    )
    assert done.returncode
    assert said in done.stderr
    assert "Traceback" not in done.stderr
