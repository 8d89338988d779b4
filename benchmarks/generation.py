"""The workloads that are Hugging Face's `generate`, and the same searches in CTranslate2.

As a script it converts one for CTranslate2, which takes PyTorch: generation.py WORKLOAD_FOLDER
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from workloads import Tensors


class Task(NamedTuple):
    checkpoint: str
    kind: str
    """Of transformers' `TFAutoModelFor...` classes."""
    prompt: str
    new_tokens: int
    padding: int
    beams: int = 1


_GERMAN = (
    "translate English to German: "
    "The house by the river is wonderful, and we would like to buy it next year."
)
TASKS = {
    "t5_translate": Task("google-t5/t5-small", "Seq2SeqLM", _GERMAN, 32, 0),
    "t5_beams": Task("google-t5/t5-small", "Seq2SeqLM", _GERMAN, 32, 0, beams=4),
    "gpt2_long": Task("distilbert/distilgpt2", "CausalLM", "The train is late again.", 200, 50256),
    "whisper_tiny": Task("openai/whisper-tiny", "SpeechSeq2Seq", "", 32, 50257),
}
_WHISPER_PROMPT = [50258, 50259, 50359, 50363]  # transcribe English, without timestamps


def build(task: Task) -> tuple[Callable[..., Any], Tensors]:
    import tensorflow as tf
    import transformers

    model = getattr(transformers, f"TFAutoModelFor{task.kind}").from_pretrained(task.checkpoint)
    options = {"max_new_tokens": task.new_tokens, "num_beams": task.beams}
    if task.kind == "SpeechSeq2Seq":
        seconds = np.arange(5 * 16000) / 16000
        siren = np.sin(2 * np.pi * (200 + 60 * np.sin(3 * seconds)) * seconds) / 5
        features = transformers.WhisperFeatureExtractor()(siren, sampling_rate=16000)
        inputs = {"input_features": np.array(features.input_features, np.float32)}
        model.generation_config.forced_decoder_ids = [*enumerate(_WHISPER_PROMPT)][1:]
    else:
        encoded = transformers.AutoTokenizer.from_pretrained(task.checkpoint)([task.prompt])
        inputs = {key: np.array(value, np.int32) for key, value in encoded.items()}
    return tf.function(
        lambda **x: model.generate(**x, **options, pad_token_id=task.padding)
    ), inputs


def ctranslate2(
    folder: Path, task: Task, inputs: Tensors, threads: int, precision: str
) -> Callable[[], Any]:
    """Its tokens are laid out as `generate` does: the prompt, the new ones, and padding."""
    import ctranslate2 as ct

    how = {"compute_type": precision, "intra_threads": threads}
    if task.kind == "SpeechSeq2Seq":
        listener = ct.models.Whisper(str(folder), **how)
        features = ct.StorageView.from_array(inputs["input_features"])
        start, length = _WHISPER_PROMPT, 1 + task.new_tokens

        def search() -> list[int]:
            (result,) = listener.generate(features, [start], beam_size=1, max_length=2 * length)
            return result.sequences_ids[0]

    else:
        words = json.loads(next(folder.glob("*vocabulary.json")).read_text("utf-8"))
        numbers = {word: number for number, word in enumerate(words)}
        (ids,) = inputs["input_ids"].tolist()
        start = ids if task.kind == "CausalLM" else [task.padding]
        prompt, length = [[words[i] for i in ids]], len(start) + task.new_tokens
        options = {"beam_size": task.beams, "return_end_token": True}
        engine = (ct.Generator if task.kind == "CausalLM" else ct.Translator)(str(folder), **how)

        def search() -> list[int]:
            if task.kind == "CausalLM":
                (result,) = engine.generate_batch(
                    prompt, max_length=task.new_tokens, include_prompt_in_result=False, **options
                )
                return result.sequences_ids[0]
            (result,) = engine.translate_batch(
                prompt, max_decoding_length=task.new_tokens, **options
            )
            return [numbers[word] for word in result.hypotheses[0]]

    return lambda: np.array([[*start, *search(), *[task.padding] * length][:length]], np.int32)


def convert(folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    class Converter(TransformersConverter):
        def load_model(self, model_class: Any, name: str, **_: Any) -> Any:
            # Its options are for transformers 5, which has no TensorFlow models.
            return model_class.from_pretrained(name)

    Converter(TASKS[folder.name].checkpoint).convert(str(folder / "model.ctranslate2"))


if __name__ == "__main__":
    convert(Path(sys.argv[1]))
