"""A detector for another environment. It needs only NumPy and Pillow, and runs on Python 3.6.

rlgc audit --detector "command:/path/to/that/python worker.py" ...
"""

import sys

import numpy as np
from PIL import Image


def load_model():
    """Put your own model here. This one predicts regions without high-frequency detail as forged."""

    def apply_box_blur(values, size):
        sums = np.pad(values, (size // 2 + 1, size // 2), mode="edge").cumsum(0).cumsum(1)
        return (sums[size:, size:] - sums[:-size, size:] - sums[size:, :-size] + sums[:-size, :-size]) / size**2

    def predict_map(image):
        gray = image.mean(2)
        detail = apply_box_blur(np.abs(gray - apply_box_blur(gray, 3)), 7)
        return 1 / (1 + (detail / 0.7) ** 4)

    return predict_map


if __name__ == "__main__":
    model = load_model()
    for line in sys.stdin:
        image_path, map_path = line.rstrip("\n").split("\t")
        probabilities = model(np.asarray(Image.open(image_path).convert("RGB")))
        np.save(map_path, probabilities.astype(np.float32))
        print("done", flush=True)  # With an image-level score: print("done", float(score), flush=True)
