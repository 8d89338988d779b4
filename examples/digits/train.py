"""Train the example model, and write it and its held-out images beside this script.

Needs TensorFlow and scikit-learn. README.md, beside this script, credits the data.
"""

import shutil
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

HERE = Path(__file__).parent
HELD_OUT = 200
FULL_INK = 16  # a pixel counts the inked dots in a 4 by 4 block


def build_network() -> keras.Model:
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Rescaling(1 / FULL_INK),
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(10, activation="softmax"),
        ]
    )


def export(network: keras.Model, folder: Path) -> None:
    @tf.function(input_signature=[tf.TensorSpec([None, 8, 8], tf.float32, name="image")])
    def classify(image: tf.Tensor) -> dict[str, tf.Tensor]:
        probabilities = network(image[..., tf.newaxis])
        return {"digit": tf.argmax(probabilities, axis=-1), "probabilities": probabilities}

    # Tracking only the weights leaves the optimiser's state out of the checkpoint.
    module = tf.Module()
    module.weights = [weight.value for weight in network.weights]
    shutil.rmtree(folder, ignore_errors=True)
    tf.saved_model.save(module, str(folder), signatures=classify)


def main() -> None:
    keras.utils.set_random_seed(0)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = digits.images[order].astype(np.float32), digits.target[order]

    network = build_network()
    network.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    network.fit(images[HELD_OUT:, ..., np.newaxis], labels[HELD_OUT:], epochs=25, verbose=0)
    export(network, HERE / "model")

    images, labels = images[:HELD_OUT], labels[:HELD_OUT]
    np.savez_compressed(HERE / "held_out.npz", image=images)
    np.save(HERE / "held_out_labels.npy", labels.astype(np.uint8))
    guesses = np.argmax(network(images[..., np.newaxis]), axis=-1)
    print(f"{np.sum(guesses == labels)} of {HELD_OUT} held-out digits are right.")


if __name__ == "__main__":
    main()
