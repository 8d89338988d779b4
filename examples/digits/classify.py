"""Read handwritten digits with a TensorFlow SavedModel, without TensorFlow."""

import time
import timeit
from pathlib import Path

import numpy as np

import headrace

HERE = Path(__file__).parent
SHOWN = 4
SHADES = " .:+#"


def draw(image: np.ndarray) -> list[str]:
    """Rows of text for an image whose pixels run from 0 to 16."""
    return ["".join(SHADES[round(pixel / 4)] * 2 for pixel in row) for row in image.tolist()]


def main() -> None:
    images = np.load(HERE / "held_out.npz")["image"]
    labels = np.load(HERE / "held_out_labels.npy")

    start = time.perf_counter()
    model = headrace.load(HERE / "model")
    result = model(image=images)
    first_call = time.perf_counter() - start
    later_call = min(timeit.repeat(lambda: model(image=images), number=1, repeat=20))

    cards = [
        [*draw(image), "", f"{digit} ({probabilities[digit]:.1%})".center(16)]
        for image, digit, probabilities in zip(
            images[:SHOWN], result["digit"], result["probabilities"]
        )
    ]
    print()
    for rows in zip(*cards):
        print("   ".join(rows))
    print(f"\n{np.sum(result['digit'] == labels)} of {len(labels)} held-out digits are right.")
    print(f"Loading, compiling and the first call took {first_call:.2f} s.")
    print(f"A later call on all {len(labels)} images takes {later_call * 1e3:.2f} ms.")


if __name__ == "__main__":
    main()
