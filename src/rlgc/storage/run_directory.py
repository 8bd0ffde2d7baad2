"""The run directory: claiming it, and writing its files."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError

from rlgc.data.dataset import get_output_name
from rlgc.data.images import write_png
from rlgc.data.sample import Pixels
from rlgc.errors import RlgcError
from rlgc.files import is_empty, write_atomically
from rlgc.storage.base import Fingerprint
from rlgc.storage.image_statistics import ImageStatistics
from rlgc.storage.results import Result, to_csv
from rlgc.storage.summary import Summary
from rlgc.storage.summary_files import save_summary

PNG_NOTICE = {
    "Comment": "Robustness test made with rlgc: this image may be inpainted, and was perturbed to test a detector."
}


class RunDirectory:
    def __init__(self, path: Path, epsilons: Sequence[int]) -> None:
        self.path = path
        self.state_directory = path / "state"
        self.policy_directory = path / "policies"
        self.max_epsilon = max(epsilons)
        self._has_several_epsilons = len(epsilons) > 1
        self._fingerprint_path = self.state_directory / "identity.json"

    def require_usable(self) -> None:
        if not self._fingerprint_path.exists() and not is_empty(self.path):
            raise RlgcError(f"--out {self.path} is not empty, and has no state/identity.json. Pass another --out.")

    def claim(self, fingerprint: Fingerprint, random: bool) -> None:
        """Start a run in an empty directory, or verify that the run there has this `fingerprint`."""
        self.require_usable()
        if not self._fingerprint_path.exists():
            write_atomically(self._fingerprint_path, fingerprint.model_dump_json().encode())
            return
        advice = "Pass another --out, or delete that directory."
        try:
            stored = Fingerprint.model_validate_json(self._fingerprint_path.read_bytes())
        except ValidationError as error:
            cause = f"{self._fingerprint_path} is damaged, or is from an earlier release"
            raise RlgcError(f"{cause}, so the run there cannot be resumed. {advice}") from error
        differences = stored.find_differences(fingerprint)
        if differences and random:
            advice += " A random detector is recognized only if it uses the generators of PyTorch, NumPy or Python."
        if differences:
            raise RlgcError(f"{self.path} holds a different run (it differs in: {', '.join(differences)}). {advice}")

    def get_image_path(self, row: Result) -> Path:
        epsilon_directory = f"epsilon-{row.epsilon}" if self._has_several_epsilons and row.epsilon else ""
        return Path(self.path, "images", epsilon_directory, row.attack, get_output_name(row.image))

    def save_image(self, row: Result, pixels: Pixels) -> None:
        write_png(self.get_image_path(row), pixels, PNG_NOTICE)

    def get_statistics_path(self, image_name: str) -> Path:
        digest = hashlib.sha256(image_name.encode(errors="surrogatepass")).hexdigest()
        return self.state_directory / "statistics" / f"{digest[:32]}.safetensors"

    def save_statistics(self, image_name: str, statistics: ImageStatistics) -> None:
        write_atomically(self.get_statistics_path(image_name), statistics.to_bytes())

    def read_statistics(self, image_name: str) -> ImageStatistics:
        path = self.get_statistics_path(image_name)
        try:
            return ImageStatistics.from_bytes(path.read_bytes())
        except SafetensorError as error:
            raise RlgcError(f"{path} is damaged. Delete it, and run the same command again.") from error

    def save_visualization(self, name: str, pixels: Pixels) -> None:
        write_png(self.path / name, pixels, PNG_NOTICE)

    def save_results(self, forged_rows: Sequence[Result], authentic_rows: Sequence[Result], summary: Summary) -> None:
        write_atomically(self.path / "results.csv", to_csv(forged_rows))
        if authentic_rows:
            write_atomically(self.path / "untouched.csv", to_csv(authentic_rows))
        save_summary(self.path, summary)
