"""A plain function: pyIFD's median-filter residual, which takes a file path and returns an unbounded heat map."""

import cv2
import numpy as np
from pyIFD.NOI4 import MedFiltForensics


def build():
    return lambda path: cv2.blur(MedFiltForensics(path).astype(np.float32), (9, 9))
