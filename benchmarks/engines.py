"""How each engine loads a workload. Each may use every core, and float32 unless its name says."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import generation
from workloads import Tensors

from headrace.backends.cpu.cores import usable_cores

Run = Callable[[], Any]

_TO_TFLITE = (
    "import sys, tensorflow as tf; "
    "converter = tf.lite.TFLiteConverter.from_saved_model(sys.argv[1]); "
    "converter.optimizations = [tf.lite.Optimize.DEFAULT] * ('int8' in sys.argv[2]); "
    "data = converter.convert(); "
    "open(sys.argv[2], 'wb').write(data)"
)
_QUANTIZE_ONNX = (
    "import os, sys; os.environ['ORT_DISABLE_TELEMETRY'] = '1'; "
    "from onnxruntime.quantization import quantize_dynamic; "
    "quantize_dynamic(*sys.argv[1:], per_channel=True)"
)


def headrace(model: Path, inputs: Tensors, precision: str = "float32") -> Run:
    import headrace

    signature = headrace.load(model, precision=precision).signatures["serving_default"]
    return lambda: signature(**inputs)["out"]


def tensorflow(model: Path, inputs: Tensors, jit: bool = False) -> Run:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(model))
    tensors = {key: tf.constant(x) for key, x in inputs.items()}
    function = tf.function(lambda **given: loaded.serve(**given), jit_compile=jit or None)
    concrete = function.get_concrete_function(**tensors)
    return lambda: concrete(**tensors)["out"].numpy()


def xla(model: Path, inputs: Tensors) -> Run:
    return tensorflow(model, inputs, jit=True)


def _is_published(model: Path, suffix: str) -> bool:
    """tf2onnx cannot convert BERT's GELU, so ONNX Runtime's int8 starts from a published export."""
    return (model.parent.name, suffix) == ("bert", ".int8.onnx")


def onnxruntime(model: Path, inputs: Tensors, suffix: str = ".onnx") -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
    session = ort.InferenceSession(model.with_suffix(suffix), options)
    if _is_published(model, suffix):
        ids, mask = (inputs[name].astype("int64") for name in ("ids", "mask"))
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    feeds = {k: x.astype(str).astype(object) if x.dtype == object else x for k, x in inputs.items()}
    return lambda: session.run(None, feeds)[0]


def openvino(model: Path, inputs: Tensors) -> Run:
    sys.modules["openvino_telemetry"] = None  # so that it sends nothing
    import openvino as ov

    core = ov.Core()
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": usable_cores()}
    request = core.compile_model(core.read_model(model), "CPU", config).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True)[0]


def litert(model: Path, inputs: Tensors, suffix: str = ".tflite") -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model.with_suffix(suffix)), num_threads=usable_cores())
    signature = interpreter.get_signature_runner()
    return lambda: signature(**inputs)["out"]


def ctranslate2(model: Path, inputs: Tensors, precision: str = "float32") -> Run:
    task, folder = generation.TASKS[model.parent.name], model.with_suffix(".ctranslate2")
    return generation.ctranslate2(folder, task, inputs, usable_cores(), precision)


FLOAT32 = {
    f.__name__: f for f in (headrace, tensorflow, xla, onnxruntime, openvino, litert, ctranslate2)
}
NARROW = {
    "headrace_bfloat16": partial(headrace, precision="bfloat16"),
    "headrace_int8": partial(headrace, precision="int8"),
    "onnxruntime_int8": partial(onnxruntime, suffix=".int8.onnx"),
    "litert_int8": partial(litert, suffix=".int8.tflite"),
    "ctranslate2_int8": partial(ctranslate2, precision="int8"),
}
"""None of these needs calibration data. Their answers are scored, and not checked."""
ENGINES = FLOAT32 | NARROW


def applies(engine: str, folder: Path) -> bool:
    """CTranslate2 runs only the architectures that it was written for, and is their peer."""
    if engine in ("onnxruntime_int8", "litert_int8"):
        return folder.name not in generation.TASKS
    return not engine.startswith("ctranslate2") or folder.name in generation.TASKS


def convert(engine: str, model: Path) -> None:
    """Once, for the engines that cannot read a SavedModel. A failure shows when they load."""
    if engine == "onnxruntime":
        out = model.with_suffix(".onnx")
        how = ["-m", "tf2onnx.convert", "--opset", "18", "--saved-model", model, "--output", out]
    elif engine == "onnxruntime_int8":
        source, out = model.with_suffix(".onnx"), model.with_suffix(".int8.onnx")
        if _is_published(model, ".int8.onnx"):
            from huggingface_hub import hf_hub_download

            source = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        else:
            convert("onnxruntime", model)
        how = ["-c", _QUANTIZE_ONNX, source, out]
    elif engine.startswith("litert"):
        out = model.with_suffix(".int8.tflite" if engine in NARROW else ".tflite")
        how = ["-c", _TO_TFLITE, model, out]
    elif engine.startswith("ctranslate2"):
        out, how = model.with_suffix(".ctranslate2"), [generation.__file__, model.parent]
    else:
        return
    tried = out.with_name(f"{out.name}.tried")  # failing takes as long as converting
    if not tried.exists():
        subprocess.run([sys.executable, *how], capture_output=True, check=False)
        tried.touch()
