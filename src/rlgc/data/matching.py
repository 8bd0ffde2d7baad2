"""Finding images that derive from one photo, such as its crops, resized copies and forgeries.

ORB descriptors of all images are sorted in several random bit orders, and only neighbors in each order are compared
(locality-sensitive hashing), so the cost per image does not depend on the number of images. Matching keypoints
give a similarity transform between two images, which is verified on their pixels.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from rlgc.data.sample import Mask, Sample

MIN_SIZE, MAX_SIZE = 192, 1536
"""Images are scaled so that their longer dimension is in this range."""
PIXELS_PER_KEYPOINT = 128
MIN_KEYPOINTS, MAX_KEYPOINTS = 500, 2000
PATCH_SIZE = 21
DESCRIPTOR_BYTES = 32
SORT_ORDERS = 12
MAX_HAMMING_DISTANCE = 40
MAX_REPROJECTION_ERROR = 1.5
MIN_INLIERS = 4
MAX_THUMBNAIL_SIZE = 256
MIN_OVERLAP_PIXELS = 500
MIN_CORRELATION = 0.6
MAX_REJECTIONS = 8
"""A pair is no longer verified once both of its images have had this many candidates rejected."""


@dataclass(frozen=True)
class Features:
    points: NDArray[np.float32]
    """N×2 keypoint coordinates in the thumbnail."""
    descriptors: NDArray[np.uint8]
    thumbnail: NDArray[np.uint8]
    """Grayscale. Forged pixels are 0, and all others at least 1."""


def _resize_to(image: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """Scale `image` so that its longer dimension is `size`."""
    scale = size / max(image.shape)
    shape = [max(1, round(scale * length)) for length in image.shape[::-1]]
    return np.asarray(cv2.resize(image, shape, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR))


def extract_features(sample: Sample) -> Features:
    """Describe the authentic region of `sample`, since unrelated forgeries may share a mask or a pasted object."""
    size = min(max(*sample.mask.shape, MIN_SIZE), MAX_SIZE)
    gray = _resize_to(np.asarray(cv2.cvtColor(sample.image, cv2.COLOR_RGB2GRAY), np.uint8), size)
    authentic = _resize_to(np.where(sample.mask & ~sample.mask.all(), np.uint8(0), np.uint8(255)), size)
    thumbnail_size = min(size // 2, MAX_THUMBNAIL_SIZE)
    thumbnail = np.maximum(_resize_to(gray, thumbnail_size), 1) * (_resize_to(authentic, thumbnail_size) == 255)

    keypoint_count = min(max(gray.size // PIXELS_PER_KEYPOINT, MIN_KEYPOINTS), MAX_KEYPOINTS)
    orb = cv2.ORB.create(keypoint_count, edgeThreshold=PATCH_SIZE // 2, patchSize=PATCH_SIZE, fastThreshold=5)
    search_region = cv2.erode(authentic, np.ones((9, 9), np.uint8))
    keypoints, descriptors = orb.detectAndCompute(gray, search_region) if min(gray.shape) > PATCH_SIZE else ((), None)
    if not keypoints:
        return Features(np.zeros((0, 2), np.float32), np.zeros((0, DESCRIPTOR_BYTES), np.uint8), thumbnail)
    points = (np.asarray(cv2.KeyPoint.convert(keypoints), np.float32) + 0.5) * (thumbnail_size / size) - 0.5
    return Features(points, np.asarray(descriptors, np.uint8), thumbnail)


def _compute_hamming_distances(first: NDArray[np.uint64], second: NDArray[np.uint64]) -> NDArray[np.uint16]:
    return np.asarray(np.einsum("ij->i", np.bitwise_count(first ^ second), dtype=np.uint16))


def _match_descriptors(words: NDArray[np.uint64], owners: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return the 2×N indices of similar descriptors that belong to different `owners`, the lower index first."""
    rng = np.random.default_rng(0)
    matches = []
    for _ in range(SORT_ORDERS):
        keys = words.view(np.uint8).take(rng.permutation(DESCRIPTOR_BYTES)[:8], axis=1).view(np.uint64).ravel()
        order = np.argsort(keys, kind="stable")
        sorted_words = words.take(order, axis=0)
        for offset in (1, 2):
            distances = _compute_hamming_distances(sorted_words[offset:], sorted_words[:-offset])
            positions = np.flatnonzero(distances <= MAX_HAMMING_DISTANCE)
            first, second = order[positions], order[positions + offset]
            match_ids = np.minimum(first, second) * len(words) + np.maximum(first, second)
            matches.append(match_ids[owners[first] != owners[second]])
    return np.array(np.divmod(np.unique(np.concatenate(matches)), len(words)))


def _compute_detail(image: NDArray[np.float32], region: Mask) -> NDArray[np.float32]:
    """Return the band-pass response in `region`, compressed so that one strong edge or logo cannot dominate."""
    response = (cv2.GaussianBlur(image, (5, 5), 0.8) - cv2.GaussianBlur(image, (7, 7), 1.6))[region]
    return np.asarray(response / (np.abs(response) + 0.5 * np.median(np.abs(response)) + 0.02), np.float32)


def _verify_overlap(first: Features, second: Features, points: NDArray[np.float32]) -> bool:
    """Return whether the thumbnails have the same detail once their 2×N×2 corresponding `points` are aligned."""
    transform, inliers = cv2.estimateAffinePartial2D(points[0], points[1], ransacReprojThreshold=MAX_REPROJECTION_ERROR)
    if np.count_nonzero(inliers) < MIN_INLIERS or not (scale := float(np.hypot(*transform[0, :2]))) > 0.1:
        return False
    if scale > 1:  # Compare at the lower of the two resolutions.
        first, second, transform, scale = second, first, cv2.invertAffineTransform(transform), 1 / scale
    shape = second.thumbnail.shape[::-1]
    source = cv2.GaussianBlur(first.thumbnail.astype(np.float32), (0, 0), max(0.1, 0.5 / scale - 0.5))
    aligned = np.asarray(cv2.warpAffine(source, transform, shape), np.float32)
    is_authentic = np.minimum(
        cv2.warpAffine(first.thumbnail, transform, shape, flags=cv2.INTER_NEAREST), second.thumbnail
    )
    overlap = cv2.erode(is_authentic, np.ones((7, 7), np.uint8)) > 0
    if np.count_nonzero(overlap) < MIN_OVERLAP_PIXELS:
        return False
    details = [_compute_detail(image, overlap) for image in (aligned, second.thumbnail.astype(np.float32))]
    return bool(details[0] @ details[1] > MIN_CORRELATION * np.linalg.norm(details[0]) * np.linalg.norm(details[1]))


def _find_candidates(features: Sequence[Features]) -> Iterator[tuple[int, int, NDArray[np.float32]]]:
    """Yield pairs of image indices with their 2×N×2 matched points, the pair with the best matches first."""
    owners = np.repeat(np.arange(len(features)), [len(image.points) for image in features])
    if not len(owners):
        return
    points = np.concatenate([image.points for image in features])
    words = np.concatenate([image.descriptors for image in features]).view(np.uint64)
    matches = _match_descriptors(words, owners)
    pair_ids = owners[matches[0]] * len(features) + owners[matches[1]]
    order = np.argsort(pair_ids, kind="stable")
    matches = matches[:, order]
    pair_ids, starts, counts = np.unique(pair_ids[order], return_index=True, return_counts=True)
    weights = np.exp2(_compute_hamming_distances(words[matches[0]], words[matches[1]]) / np.float32(-3))
    for index in np.argsort(-np.add.reduceat(weights, starts), kind="stable"):
        if counts[index] >= MIN_INLIERS:
            first, second = divmod(int(pair_ids[index]), len(features))
            yield first, second, points[matches[:, starts[index] : starts[index] + counts[index]]]


def group_images(keys: Sequence[tuple[str, str]], features: Mapping[str, Features]) -> NDArray[np.intp]:
    """Return a group index for each image. The indices are in a pseudorandom order that depends only on the content.

    Args:
        keys: The digest and the recorded source photo of each image.
        features: By digest, for the images whose content is to be compared.
    """
    groups = DisjointSet(key for pair in keys for key in pair)
    for digest, photo in keys:
        groups.merge(digest, photo)
    digests = sorted(features)
    ordered = [features[digest] for digest in digests]
    rejections = [0] * len(digests)
    for first, second, points in _find_candidates(ordered):
        if min(rejections[first], rejections[second]) >= MAX_REJECTIONS or groups.connected(
            digests[first], digests[second]
        ):
            continue
        if _verify_overlap(ordered[first], ordered[second], points):
            groups.merge(digests[first], digests[second])
        else:
            rejections[first] += 1
            rejections[second] += 1

    sort_keys: dict[str, str] = {}
    for _, photo in keys:
        root, photo_hash = groups[photo], hashlib.sha256(photo.encode()).hexdigest()
        sort_keys[root] = min(photo_hash, sort_keys.get(root, photo_hash))
    return np.unique([sort_keys[groups[photo]] for _, photo in keys], return_inverse=True)[1]
