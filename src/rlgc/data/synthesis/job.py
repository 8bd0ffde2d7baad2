"""A resumable job that turns a directory of photos into a data set of forgeries."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from rlgc.data.images import INPAINTER_KEY, SOURCE_KEY, list_image_files, open_image, read_image, write_png
from rlgc.data.sample import hash_pixels
from rlgc.data.synthesis.classical import CLASSICAL
from rlgc.data.synthesis.inpainters import Inpainter, get_short_name, sample_request
from rlgc.errors import RlgcError
from rlgc.files import write_atomically
from rlgc.progress import Progress, logger

MAX_BATCH_SIZE = 8
MAX_BATCH_PIXELS = 2**20
MAX_STEM_LENGTH = 40


@dataclass(frozen=True)
class PlannedForgery:
    index: int
    photo: Path
    inpainter: str
    image_path: Path

    @property
    def mask_path(self) -> Path:
        return self.image_path.with_stem(f"{self.image_path.stem}_mask")

    def is_written(self) -> bool:
        """Return whether the image and the mask exist and are complete. Checksums are verified without decoding."""
        try:
            for path in (self.image_path, self.mask_path):
                with open_image(path) as file:
                    file.verify()
        except RlgcError:
            return False
        return True


def plan_forgeries(
    photos: Sequence[Path], inpainters: Sequence[str], count: int, output_directory: Path
) -> list[PlannedForgery]:
    """Cycle through `photos`. Each pass assigns every photo its next inpainter."""
    forgeries = []
    for index in range(count):
        pass_index, photo_index = divmod(index, len(photos))
        photo, inpainter = photos[photo_index], inpainters[(pass_index + photo_index) % len(inpainters)]
        name = f"{photo.stem[:MAX_STEM_LENGTH]}_{index:05d}_{get_short_name(inpainter)}.png"
        forgeries.append(PlannedForgery(index, photo, inpainter, output_directory / name))
    return forgeries


def _compute_fingerprint(photos: Sequence[Path], forgeries: Sequence[PlannedForgery], seed: int) -> dict[str, Any]:
    photos_digest = hashlib.sha256()
    for photo in photos:
        photos_digest.update(hashlib.sha256(photo.read_bytes()).digest())
    inpainters = list(dict.fromkeys(forgery.inpainter for forgery in forgeries))
    settings = {"photos": photos_digest.hexdigest(), "inpainters": inpainters, "count": len(forgeries), "seed": seed}
    files = (Path(spec.rpartition(":")[0]) for spec in inpainters)
    if code_digests := [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.suffix == ".py"]:
        settings["inpainter_code"] = code_digests
    return settings


def prepare_output_directory(
    directory: Path, photos: Sequence[Path], forgeries: Sequence[PlannedForgery], seed: int
) -> None:
    """Record the job's fingerprint in a directory without images, or verify that its images are from the same job."""
    fingerprint, path = _compute_fingerprint(photos, forgeries, seed), directory / ".forge.json"
    if not list_image_files(directory):
        write_atomically(path, json.dumps({"settings": fingerprint}).encode())
        return
    try:
        stored = dict(json.loads(path.read_bytes())["settings"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise RlgcError(f"--out {directory} already contains images. Pass another --out.") from error
    if differences := [
        key.replace("_", " ") for key in stored | fingerprint if stored.get(key) != fingerprint.get(key)
    ]:
        raise RlgcError(
            f"--out {directory} already contains images from a job that differs in: {', '.join(differences)}. "
            "Pass another --out."
        )


def _iterate_batches(forgeries: Sequence[PlannedForgery]) -> Iterator[list[PlannedForgery]]:
    """Keep the forgeries of one photo in one batch where possible, so that the photo is decoded once."""
    batch: list[PlannedForgery] = []
    batch_pixels = 0
    for photo, photo_forgeries in groupby(sorted(forgeries, key=attrgetter("photo")), attrgetter("photo")):
        with open_image(photo) as file:
            photo_pixels = file.width * file.height
        for chunk in batched(photo_forgeries, MAX_BATCH_SIZE):  # noqa: B911
            chunk_pixels = photo_pixels * len(chunk)
            if batch and (len(batch) + len(chunk) > MAX_BATCH_SIZE or batch_pixels + chunk_pixels > MAX_BATCH_PIXELS):
                yield batch
                batch, batch_pixels = [], 0
            batch += chunk
            batch_pixels += chunk_pixels
    if batch:
        yield batch


def _forge_batch(batch: Sequence[PlannedForgery], inpainter: Inpainter, seed: int) -> int:
    """Write the forgeries of which a file is missing or corrupt, and return their number.

    The whole batch is computed, because a model's output and random state depend on the batch.
    """
    photos = {path: read_image(path) for path in {forgery.photo for forgery in batch}}
    requests = [sample_request(photos[forgery.photo], (seed, forgery.index), str(forgery.photo)) for forgery in batch]
    written_count = 0
    for forgery, request, image in zip(batch, requests, inpainter(requests), strict=True):
        if forgery.is_written():
            continue
        text = {
            SOURCE_KEY: hash_pixels(request.photo),
            INPAINTER_KEY: get_short_name(forgery.inpainter),
            "Source file": ascii(forgery.photo.name)[1:-1],
        }
        write_png(forgery.mask_path, request.mask * np.uint8(255))
        write_png(forgery.image_path, image, text)
        written_count += 1
    return written_count


def write_forgeries(
    forgeries: Sequence[PlannedForgery], inpainters: Mapping[str, Inpainter], seed: int, progress: Progress
) -> None:
    """Write each forgery whose image or mask is missing or corrupt."""
    written = {forgery for forgery in forgeries if forgery.is_written()}
    completed_count = len(written)
    if completed_count:
        logger.warning(f"Keeping {completed_count} existing forgeries.")
    for spec, inpainter in inpainters.items():
        batches = _iterate_batches([forgery for forgery in forgeries if forgery.inpainter == spec])
        pending = [batch for batch in batches if not written.issuperset(batch)]
        # A model is multithreaded itself. PatchMatch has one random state per process.
        worker_count = -1 if spec in CLASSICAL else 1
        backend = "processes" if spec == "patchmatch" else "threads"
        tasks = (joblib.delayed(_forge_batch)(batch, inpainter, seed) for batch in pending)
        for written_count in joblib.Parallel(worker_count, prefer=backend, return_as="generator")(tasks):
            completed_count += written_count
            progress("Forging", completed_count, len(forgeries))
