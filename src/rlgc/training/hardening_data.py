"""Splits the data of a hardening, by source photo, into training, validation and held-out images."""

import math
from dataclasses import dataclass

from rlgc.data.dataset import Dataset
from rlgc.errors import RlgcError
from rlgc.paired_differences import CONFIDENCE
from rlgc.training.hardening_config import Hardening

MIN_HELD_OUT_PHOTOS = 2
"""A confidence bound needs a variance between photos."""
MIN_TESTED_ALLOWANCE = 0.01
"""A smaller allowance needs as many held-out forgeries as this one."""


@dataclass(frozen=True)
class HardeningData:
    training: Dataset
    validation: Dataset
    """These images select the weights."""
    held_out: Dataset
    """These images only accept or reject the selected weights."""

    def select_audited_images(self, max_count: int) -> Dataset:
        """Return at most `max_count` held-out forgeries, and as many authentic images."""
        subsets = (self.held_out.select_forgeries(), self.held_out.select_authentic_images())
        return self.held_out.select_records(
            record for subset in subsets for record in subset.select_evenly(max_count).records
        )


def count_required_forgeries(allowance: float) -> int:
    """Return the size of a sample that is likely to include a kind of image that makes up the fraction `allowance`.

    A detector that loses all such images exceeds the allowance, and the other images' variance does not reveal that.
    """
    if allowance == 1:
        return MIN_HELD_OUT_PHOTOS
    count = math.log(1 - CONFIDENCE) / math.log(1 - max(allowance, MIN_TESTED_ALLOWANCE))
    return max(MIN_HELD_OUT_PHOTOS, math.ceil(count))


def split_hardening_data(data: Dataset, validation_data: Dataset | None, config: Hardening) -> HardeningData:
    """Raise if more than half of the forgeries would be needed to test `config.clean_allowance`."""
    if validation_data is not None:
        if not len(validation_data.select_forgeries()):
            raise RlgcError(f"--validation-data {validation_data.label} has no forgeries.")
        data = data.exclude_photos_of(validation_data)
    forgery_count, required_count = len(data.select_forgeries()), count_required_forgeries(config.clean_allowance)

    def build_error(shortage: str) -> RlgcError:
        exclusion = "" if validation_data is None else ", without the photos that --validation-data has too"
        return RlgcError(
            f"Too few images to show that clean kappa drops by at most --clean-allowance {config.clean_allowance:g}, "
            f"so no weights were written. That needs {required_count} held-out forgeries, of at least "
            f"{MIN_HELD_OUT_PHOTOS} photos, and {2 * required_count} in all. {data.label} has {shortage}{exclusion}. "
            "Add forgeries of other photos, for example with `rlgc forge`, or raise --clean-allowance."
        )

    if forgery_count < 2 * required_count:
        raise build_error(f"{forgery_count} forgeries")
    development_data, held_out = data.split_train_validation(config.held_out_images, required_count)
    held_out_forgeries = held_out.select_forgeries()
    if len(held_out_forgeries) < required_count or len(set(held_out_forgeries.group_by_photo())) < MIN_HELD_OUT_PHOTOS:
        raise build_error(f"{forgery_count} forgeries, but of too few photos")
    if validation_data is None:
        development_data, validation_data = development_data.split_train_validation(config.guard.images)
    return HardeningData(development_data, validation_data, held_out)
