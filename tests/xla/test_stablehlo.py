import json
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.extend import backend, mlir
from jax.interpreters.mlir import make_ir_context
from manual import examples

import headrace
from headrace.cli import main


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def load(folder):
    """Runs the module as any other user of XLA would, with nothing of ours."""
    artifact = (folder / "model.mlirbc").read_bytes()
    assert b".py" not in artifact  # no path of the machine that wrote it
    with make_ir_context():
        text = str(mlir.deserialize_portable_artifact(artifact))
    assert "custom_call" not in text
    client = backend.get_backend("cpu")
    devices = client.local_devices()[:1]
    executable = client.compile_and_load(text, devices, backend.get_compile_options(1, 1))

    def run(*arrays):
        with jax.enable_x64(True):
            return list(map(np.asarray, executable.execute(list(map(jax.device_put, arrays)))))

    return run, json.loads((folder / "model.json").read_text())


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands, [script] = examples("xla.md", tmp_path)
    assert [command(*each) for each in commands] == [0, 0]
    exec(script, names := {})
    assert np.abs(names["saliency"]).max() > 0

    run, description = load(Path("digits"))
    *outputs, status = run(names["images"])
    expected = headrace.load("examples/digits/model")(image=names["images"])
    assert status == 0
    for got, info in zip(outputs, description["outputs"], strict=True):
        np.testing.assert_allclose(got, expected[info["name"]], atol=1e-6, strict=True)


def test_a_signature_that_computes_nothing(tmp_path):
    graph = tmp_path / "graph.pbtxt"
    graph.write_text('node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: 1 } } }')
    options = "--inputs", "x", "--outputs", "x", "--shape", "x=2", "-o", tmp_path
    assert command("compile", graph, "--emit", "stablehlo", *options) == 0
    run, _ = load(tmp_path)
    assert [x.tolist() for x in run(np.float32([1, 2]))] == [[1, 2], 0]


def test_state_and_status(saved, tmp_path):
    options = "--emit", "stablehlo", "--signature", "checked", "-o", tmp_path
    assert command("compile", saved, *options) == 0
    run, description = load(tmp_path)
    names = [each["name"] for each in description["state"]]
    x = np.float32([1, 2])
    _, *state, status = run(x, *np.load(tmp_path / "model.npz").values())
    y, *state, status = run(x, *state)
    assert (y.tolist(), status) == ([2, 4], 0)
    _, *state, status = run(-x, *state)
    assert "not positive" in description["errors"][status - 1]["message"]
    after = {name: array.tolist() for name, array in zip(names, state)}
    assert after == {"steps": (1 << 40) + 3, "total": [2, 4]}


def test_special_functions_are_plain_stablehlo(saved, functions, tmp_path):
    options = "--emit", "stablehlo", "--signature", "special", "-o", tmp_path
    assert command("compile", saved, *options) == 0
    x = np.float32([0.25, -1.5])
    expected = functions["special"][0](x)["y"]
    np.testing.assert_allclose(load(tmp_path)[0](x)[0], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "use --shape"),
        (["--signature", "unique", "--shape", "x=3"], "distinct' (Unique)"),
        (["--signature", "fill"], "needs the value of input 'n'"),
        (["--signature", "fill", "--signature", "total"], "one signature"),
    ],
)
def test_refusals(saved, tmp_path, capsys, options, message):
    assert command("compile", saved, "--emit", "stablehlo", "-o", tmp_path / "out", *options) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
