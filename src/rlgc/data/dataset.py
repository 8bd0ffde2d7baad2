"""A validated data set whose images are read on demand."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import overload

import numpy as np
from numpy.typing import NDArray

from rlgc.data.binarization import Polarity as Polarity
from rlgc.data.images import apply_orientation, read_image
from rlgc.data.masks import read_mask, resize_mask
from rlgc.data.matching import Features, extract_features, group_images
from rlgc.data.pairs import Pair
from rlgc.data.parallel import map_in_threads
from rlgc.data.sample import Sample
from rlgc.errors import RlgcError

VALIDATION_DIVISOR = 5
"""A validation split takes at most one image in this many."""


def get_output_name(name: str) -> PurePosixPath:
    """Return the path of an image's attacked version, relative to `images/<attack>/` in a run directory."""
    return PurePosixPath(name).with_suffix(".png")


@dataclass(frozen=True)
class ImageRecord:
    """The metadata of one image of a data set."""

    name: str
    origin: Pair | Sample
    shape: tuple[int, int]
    forged: bool
    image_digest: str
    mask_digest: str
    looks_inverted: bool
    """The mask is mostly white, and white counts as forged only by default."""

    @property
    def pixel_count(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def photo(self) -> str:
        """The recorded source photo. `rlgc forge` records its digest, so an authentic copy has the same value."""
        return self.origin.source or self.image_digest


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Sequence[Sample]):
    """The result of `load_data`. Reading is thread-safe."""

    records: list[ImageRecord]
    label: str
    forged: Polarity = "white"
    directories: tuple[Path, ...] = ()
    """The directories in which a new image file would become part of the data set."""
    left_out: tuple[str, ...] = ()
    """Each skipped file or row, with the reason."""
    embedded: bool = False
    """The images are synthesized from the few embedded photos, so they are not grouped by their content."""
    _features: dict[str, Features] = field(default_factory=dict)
    """A cache by image digest, which subsets share."""

    def __len__(self) -> int:
        return len(self.records)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Dataset: ...
    def __getitem__(self, index: int | slice) -> Sample | Dataset:
        return self.select_records(self.records[index]) if isinstance(index, slice) else self.read(self.records[index])

    def read(self, record: ImageRecord) -> Sample:
        origin = record.origin
        if isinstance(origin, Sample):
            return origin
        image = apply_orientation(read_image(origin.image), origin.undo_orientation, inverse=True)
        if origin.mask is None:
            mask = np.zeros(image.shape[:2], bool)
        else:
            mask = resize_mask(read_mask(origin.mask, self.forged, validate=False).mask, image.shape)
        return Sample(record.name, image, mask, origin.source, origin.inpainter)

    def select_records(self, records: Iterable[ImageRecord]) -> Dataset:
        return replace(self, records=list(records))

    def select_forgeries(self) -> Dataset:
        return self.select_records(record for record in self.records if record.forged)

    def select_authentic_images(self) -> Dataset:
        return self.select_records(record for record in self.records if not record.forged)

    def select_evenly(self, count: int) -> Dataset:
        """Return at most `count` evenly spaced images."""
        count = min(count, len(self))
        return self.select_records(self.records[index * len(self) // count] for index in range(count))

    def _get_features(self) -> dict[str, Features]:
        missing = [record for record in self.records if record.image_digest not in self._features]
        max_pixels = max((record.pixel_count for record in missing), default=1)
        extracted = map_in_threads(lambda record: extract_features(self.read(record)), missing, max_pixels)
        self._features.update(zip([record.image_digest for record in missing], extracted, strict=True))
        return {record.image_digest: self._features[record.image_digest] for record in self.records}

    def group_by_photo(self, *others: Dataset) -> NDArray[np.intp]:
        """Return a group index for each image of this data set, followed by those of `others`.

        Images are in one group if they have the same recorded source or overlapping content, directly or through
        further images. The indices depend on neither the names nor the order of the images.
        """
        datasets = (self, *others)
        features: dict[str, Features] = {}
        if not any(dataset.embedded for dataset in datasets):
            for dataset in datasets:
                features |= dataset._get_features()
        keys = [(record.image_digest, record.photo) for dataset in datasets for record in dataset.records]
        return group_images(keys, features)

    def exclude_photos_of(self, other: Dataset) -> Dataset:
        """Return the images that have no source photo in common with `other`."""
        groups = self.group_by_photo(other)
        is_shared = np.isin(groups[: len(self)], groups[len(self) :])
        return self.select_records(record for record, shared in zip(self.records, is_shared, strict=True) if not shared)

    def split_train_validation(self, max_count: int, min_count: int = 1) -> tuple[Dataset, Dataset]:
        """Split into a training set and a validation set that have no source photo in common.

        The validation set has up to a fifth, and at most `max_count`, of the forgeries and of the authentic images.
        It has `min_count` forgeries if that is more, and if other photos remain.
        """
        grouped = list(zip(self.group_by_photo().tolist(), self.records, strict=True))
        shuffled = sorted(grouped, key=lambda item: (item[0], item[1].image_digest))
        forgeries = [(group, record) for group, record in shuffled if record.forged]
        authentic = [(group, record) for group, record in shuffled if not record.forged]

        # The last group is reserved for training, even if it contains almost all forgeries.
        candidates = [(group, record) for group, record in forgeries if group != forgeries[-1][0]]
        if not candidates:
            raise RlgcError(
                f"{self.label}: a training and a validation set need forgeries of more photos. Crops and forgeries of "
                "one photo count as one. Add more."
            )
        validation = candidates[: max(min_count, min(max_count, len(forgeries) // VALIDATION_DIVISOR))]
        training_groups = {group for group, _ in forgeries} - {group for group, _ in validation}
        candidates = [(group, record) for group, record in authentic if group not in training_groups]
        validation += candidates[: min(max_count, len(authentic) // VALIDATION_DIVISOR)]

        validation_groups = {group for group, _ in validation}
        return (
            self.select_records(record for group, record in grouped if group not in validation_groups),
            self.select_records(record for _, record in validation),
        )

    def require_output_outside(self, out: Path) -> None:
        for directory in self.directories:
            if out.resolve().is_relative_to(directory):
                raise RlgcError(
                    f"--out {out} is inside {directory}, so its images would be loaded as data. Pass another --out."
                )

    @property
    def digest(self) -> str:
        """A digest of the names, pixels and binarized masks."""
        contents = [(record.name, record.image_digest, record.mask_digest) for record in self.records]
        return hashlib.sha256(ascii(contents).encode()).hexdigest()
