"""The base class of stored records, and the fingerprint that decides whether a job may resume."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, JsonValue

FORMAT_VERSION = 4
"""The format version of run directories and weights files."""

Parameters = dict[str, JsonValue]
"""The fields of a settings object, as JSON values."""


class Record(BaseModel):
    """Field names are JSON keys. Unknown keys are ignored, so renaming a field that has a default loses data."""

    model_config = ConfigDict(frozen=True, defer_build=True)


def to_parameters(settings: Mapping[str, Any]) -> Parameters:
    """Return `settings` after a JSON round trip, so that they compare equal to stored ones (tuples become lists)."""
    parameters: Parameters = json.loads(json.dumps(settings))
    return parameters


class Fingerprint(Record):
    """Everything that must match for stored work to be resumed or reused."""

    settings: Parameters
    behaviour: dict[str, list[float]] = {}
    """The output fingerprint: the detector's pooled logits, by image name. It reveals edits that no digest covers."""

    def find_differences(self, other: Fingerprint, tolerance: float = 1e-3) -> list[str]:
        """Return the names of the settings that differ, or `["detector"]` if only the outputs do."""
        names = self.settings | other.settings
        differing = [name.replace("_", " ") for name in names if self.settings.get(name) != other.settings.get(name)]
        return differing or ([] if self._has_same_outputs(other, tolerance) else ["detector"])

    def _has_same_outputs(self, other: Fingerprint, tolerance: float) -> bool:
        # An image on which the detector failed in one invocation is in only one of the fingerprints.
        shared_images = self.behaviour.keys() & other.behaviour.keys()
        if not shared_images:
            return self.behaviour == other.behaviour
        return all(
            abs(logit - other_logit) <= tolerance
            for image in shared_images
            for logit, other_logit in zip(self.behaviour[image], other.behaviour[image], strict=False)
        )
