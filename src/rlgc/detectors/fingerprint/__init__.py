"""Fingerprints of a detector, which keep a changed detector from reusing another's results."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

import cv2
import numpy as np
from scipy.special import logit

from rlgc.detectors.checks.samples import CheckSample, add_uniform_noise
from rlgc.detectors.detector import Detector
from rlgc.detectors.fingerprint.object_graph import ObjectGraph
from rlgc.detectors.fingerprint.source_files import find_module_files, hash_files
from rlgc.detectors.prediction import Prediction
from rlgc.devices import seed_global_generators
from rlgc.errors import DetectorCrash

GRID_SIZE = 4
NOISE_AMPLITUDE = 4
MIN_PROBABILITY = 1e-4


def hash_detector(detector: Detector) -> str:
    """Return a digest of the input/output config, preprocessing, user code, library versions and weights."""
    graph = ObjectGraph(detector.adapter.model)
    files, import_roots = set(graph.source_files), []
    if model_file := detector.origin.file:
        onnx_external_data = model_file.with_name(f"{model_file.name}.data")
        files |= {path for path in (model_file, onnx_external_data) if path.is_file()}
    if worker := detector.worker:
        import_roots = [worker.directory]
        files.update(worker.list_script_files())
        if worker.module_name:
            files.update(find_module_files(f"{worker.module_name}.__main__", import_roots))
    parts = [
        detector.io_config.model_dump_json(exclude={"timeout"}),
        str(detector.preprocessing),
        *graph.list_descriptions(),
        *hash_files(files, import_roots),
    ]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _pool_logits(prediction: Prediction) -> list[float]:
    bounds = MIN_PROBABILITY, 1 - MIN_PROBABILITY
    map_logits = logit(prediction.map.clip(*bounds))
    cells = cv2.resize(map_logits, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA)
    return [*cells.ravel().tolist(), float(logit(np.clip(prediction.score or 0, *bounds)))]


def compute_output_fingerprint(detector: Detector, samples: Sequence[CheckSample]) -> dict[str, list[float]]:
    """Return pooled logits by image name. They reveal changes that `hash_detector` cannot see.

    The images are the first of `samples` and, with noise that would reveal a new defense, two detected ones. Each is
    queried alone, so the result does not depend on the batch size. A random detector is seeded.
    """
    detected = sorted(
        (sample for sample in samples if detector.criterion.is_detected(sample.kappa)), key=lambda sample: sample.name
    )
    # With the first and the last, two runs still share an image if the detector crashed on one of them.
    images = {
        f"{sample.name} with noise": add_uniform_noise(sample.image, NOISE_AMPLITUDE)
        for sample in (*detected[:1], *detected[-1:])
    }
    fingerprint = {}
    if detector.io_config.random:
        images |= {sample.name: sample.image for sample in samples}
    else:
        fingerprint[samples[0].name] = _pool_logits(samples[0].prediction)
    for name, image in images.items():
        with seed_global_generators(0), suppress(DetectorCrash):
            fingerprint[name] = _pool_logits(detector.predict(image, "checks"))
    return fingerprint
