"""Writes some of scikit-learn's digits as PNG files, in a folder for each digit.

The images and labels are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak, in the UCI Machine Learning Repository.
"""

import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits


def main(folder, count=600):
    digits = load_digits()
    for number in range(int(count)):
        path = Path(folder, str(digits.target[number]), f"{number:04}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[number] * 255 / 16).astype("uint8")).save(path)


if __name__ == "__main__":
    main(*sys.argv[1:] or ["digits"])
