"""Save the benchmark workloads, which are too large to keep in the repository.

It needs TensorFlow. `bert`, `gpt2_decode` and the family `generation` also need the rest of
peers.txt, and download their trained weights. The others have seeded random weights.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import generation
import keras
import numpy as np
import tensorflow as tf
from workloads import Tensors, Workload

from headrace.cli.oracle import Oracle
from headrace.formats.saved_model.model_file import read_model

Built = tuple[Callable[..., Any], Tensors]
WORKLOADS: dict[str, tuple[str, Callable[[], Built]]] = {}
STATEFUL = {"train_step"}
rng = np.random.default_rng(0)


def workload(family: str) -> Callable[[Callable[[], Built]], Callable[[], Built]]:
    def register(build: Callable[[], Built]) -> Callable[[], Built]:
        WORKLOADS[build.__name__] = family, build
        return build

    return register


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def classifier(network: Callable[..., keras.Model], batch: int = 1) -> Built:
    model = network(weights=None, classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(normal(4, 224, 224, 3), training=True)  # real statistics keep activations near 1
    return lambda x: model(x, training=False), {"x": normal(batch, 224, 224, 3)}


@workload("networks")
def resnet50() -> Built:
    return classifier(keras.applications.ResNet50)


@workload("networks")
def mobilenet_v2() -> Built:
    return classifier(keras.applications.MobileNetV2)


@workload("networks")
def efficientnet_b0_x8() -> Built:
    return classifier(keras.applications.EfficientNetB0, batch=8)


@workload("networks")
def bert() -> Built:
    import transformers

    model = transformers.TFAutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    ids = rng.integers(1000, 20000, (1, 128), np.int32)
    inputs = {"ids": ids, "mask": np.ones_like(ids)}
    return lambda ids, mask: model(input_ids=ids, attention_mask=mask).last_hidden_state, inputs


@workload("loops")
def lstm() -> Built:
    layers = [keras.layers.LSTM(256, return_sequences=True), keras.layers.LSTM(256)]
    model = keras.Sequential([keras.Input((100, 64)), *layers, keras.layers.Dense(10)])
    return lambda x: model(x), {"x": normal(1, 100, 64)}


@workload("loops")
def gpt2_decode() -> Built:
    """Greedy decoding with a key/value cache that grows by one position each step."""
    import transformers

    model = transformers.TFAutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def step(ids: tf.Tensor, past: Any) -> tuple[tf.Tensor, Any]:
        out = model(input_ids=ids, past_key_values=past, use_cache=True)
        return tf.argmax(out.logits[:, -1:], -1, tf.int32), list(out.past_key_values)

    def decode(ids: tf.Tensor) -> tf.Tensor:
        tokens, past = step(ids, None)

        def body(tokens: tf.Tensor, past: Any) -> tuple[tf.Tensor, Any]:
            token, past = step(tokens[:, -1:], past)
            return tf.concat([tokens, token], 1), past

        shapes = tf.TensorShape([1, None]), [tf.TensorShape([2, 1, 12, None, 64])] * 6
        return tf.while_loop(lambda t, _: tf.shape(t)[1] < 16, body, (tokens, past), shapes)[0]

    return decode, {"ids": np.array([[464, 3139, 1748, 286, 4881, 318, 257, 1295]], np.int32)}


@workload("loops")
def ode_rk4() -> Built:
    """A Van der Pol oscillator: 2,000 steps on a state of two numbers."""

    def slope(y: tf.Tensor) -> tf.Tensor:
        return tf.stack([y[1], 0.5 * (1 - y[0] * y[0]) * y[1] - y[0]])

    def step(y: tf.Tensor, h: tf.Tensor) -> tf.Tensor:
        a = slope(y)
        b = slope(y + h / 2 * a)
        c = slope(y + h / 2 * b)
        return y + h / 6 * (a + 2 * b + 2 * c + slope(y + h * c))

    inputs = {"y": np.array([2, 0], np.float32), "h": np.full(2000, 0.005, np.float32)}
    return lambda y, h: tf.scan(step, h, y), inputs


@workload("loops")
def viterbi() -> Built:
    transitions = tf.Variable(normal(32, 32))

    def decode(scores: tf.Tensor) -> tf.Tensor:
        def forward(state: Any, score: tf.Tensor) -> Any:
            paths = state[0][:, :, None] + transitions
            return tf.reduce_max(paths, 1) + score, tf.argmax(paths, 1, tf.int32)

        start = scores[0], tf.zeros([8, 32], tf.int32)
        best, pointers = tf.scan(forward, scores[1:], start)
        last = tf.argmax(best[-1], 1, tf.int32)
        return tf.scan(lambda tag, p: tf.gather(p, tag, batch_dims=1), pointers, last, reverse=True)

    return decode, {"scores": normal(200, 8, 32)}


@workload("fusion")
def black_scholes() -> Built:
    def price(spot: tf.Tensor, strike: tf.Tensor, years: tf.Tensor) -> tf.Tensor:
        spread = 0.3 * tf.sqrt(years)
        d = (tf.math.log(spot / strike) + 0.065 * years) / spread
        up, down = (0.5 + 0.5 * tf.math.erf(v * 0.5**0.5) for v in (d, d - spread))
        return spot * up - strike * tf.exp(-0.02 * years) * down

    names = ("spot", "strike", "years")
    return price, {k: rng.uniform(0.5, 2, 1 << 20).astype(np.float32) for k in names}


@workload("fusion")
def norm_gelu_softmax() -> Built:
    gain, bias = tf.Variable(normal(1024)), tf.Variable(normal(1024))

    def block(x: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        y = (x - mean) * tf.math.rsqrt(variance + 1e-5) * gain + bias
        return tf.nn.softmax(tf.nn.gelu(y, approximate=True) + x)

    return block, {"x": normal(1024, 1024)}


@workload("fusion")
def heat_stencil() -> Built:
    def step(i: tf.Tensor, u: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        p = tf.pad(u, [[1, 1], [1, 1]])
        return i + 1, u + 0.2 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)

    return lambda u: tf.while_loop(lambda i, _: i < 50, step, (0, u))[1], {"u": normal(512, 512)}


@workload("fusion")
def log_mel() -> Built:
    def features(audio: tf.Tensor) -> tf.Tensor:
        power = tf.abs(tf.signal.stft(audio, 400, 160, 512)) ** 2
        bank = tf.signal.linear_to_mel_weight_matrix(80, 257, 16000, 20.0, 8000.0)
        return tf.math.log(power @ bank + 1e-6)

    return features, {"audio": normal(160000, scale=0.1)}


@workload("small")
def mlp() -> Built:
    layers = [keras.layers.Dense(n, "relu") for n in (128, 64)]
    model = keras.Sequential([keras.Input((32,)), *layers, keras.layers.Dense(4, "softmax")])
    return lambda x: model(x), {"x": normal(1, 32)}


@workload("small")
def ranker() -> Built:
    """Strings, a vocabulary and hashing in front of embeddings and a dense tower."""
    words = [f"city{i}" for i in range(1000)]
    initial = tf.lookup.KeyValueTensorInitializer(words, np.arange(1, 1001))
    table = tf.lookup.StaticHashTable(initial, 0)
    cities, items = tf.Variable(normal(1001, 16)), tf.Variable(normal(50000, 32))
    layers = [keras.layers.Dense(n, "relu") for n in (256, 64)]
    tower = keras.Sequential([keras.Input((61,)), *layers, keras.layers.Dense(1, "sigmoid")])

    def score(city: tf.Tensor, item: tf.Tensor, dense: tf.Tensor) -> tf.Tensor:
        where = tf.gather(cities, table.lookup(city))
        what = tf.gather(items, tf.strings.to_hash_bucket_fast(item, 50000))
        return tower(tf.concat([where, what, tf.math.log1p(tf.abs(dense))], 1))

    score.table = table
    city = np.array([f"city{i}".encode() for i in rng.integers(0, 1200, 32)], object)
    item = np.array([f"sku-{i}".encode() for i in rng.integers(0, 10**9, 32)], object)
    return score, {"city": city, "item": item, "dense": normal(32, 13)}


@workload("small")
def train_step() -> Built:
    """One Adam step: gradients and in-place variable updates."""
    layers = [keras.layers.Dense(n, "relu") for n in (256, 128)]
    model = keras.Sequential([keras.Input((784,)), *layers, keras.layers.Dense(10)])
    optimizer = keras.optimizers.Adam(1e-6)
    optimizer.build(model.trainable_variables)

    def step(x: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(label, model(x)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return loss

    return step, {"x": normal(64, 784), "label": rng.integers(0, 10, 64, np.int32)}


WORKLOADS |= {
    name: ("generation", partial(generation.build, task)) for name, task in generation.TASKS.items()
}


def build(name: str) -> Built:
    """The same weights and inputs, whichever workloads were built before."""
    global rng
    rng = np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    return WORKLOADS[name][1]()


def save(folder: Path, name: str, shapes: dict[str, list[int | None]] | None = None) -> None:
    """`shapes` declares inputs with open sizes, in place of those of the sample."""
    function, inputs = build(name)
    specs = {
        key: tf.TensorSpec((shapes or {}).get(key, x.shape), tf.constant(x).dtype, key)
        for key, x in inputs.items()
    }
    module = tf.Module()
    module.serve = tf.function(lambda **kwargs: {"out": function(**kwargs)}, autograph=False)
    concrete = module.serve.get_concrete_function(**specs)
    module.state = [list(concrete.variables), getattr(function, "table", None)]
    tf.saved_model.save(module, str(folder / "model"), concrete)
    file = read_model(folder / "model")
    signature = file.signatures["serving_default"]
    feeds = {signature.inputs[key].name: x for key, x in inputs.items()}
    [expected] = Oracle(file).run([signature.outputs["out"].name], feeds)
    Workload(folder, inputs, expected, name in STATEFUL).write()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(WORKLOADS)}")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - set(WORKLOADS)):
        parser.error(f"there is no workload {unknown[0]!r}; there are {', '.join(WORKLOADS)}")
    for name in arguments.names or WORKLOADS:
        save(arguments.folder / WORKLOADS[name][0] / name, name)
        print("saved", name, flush=True)


if __name__ == "__main__":
    main()
