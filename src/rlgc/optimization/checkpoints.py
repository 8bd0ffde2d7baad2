"""Saves and restores a training in progress."""

import time
from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter
from torch import nn

from rlgc import distributed
from rlgc.errors import RlgcError
from rlgc.files import require_replaceable
from rlgc.optimization.optimizer import Optimizer
from rlgc.progress import logger
from rlgc.storage.base import Fingerprint
from rlgc.storage.headers import CheckpointHeader
from rlgc.storage.weights import load_weights, save_weights

MIN_INTERVAL_SECONDS = 5.0
MAX_TIME_FRACTION = 0.03
"""The interval grows until saving takes at most this fraction of the training time."""


def get_checkpoint_path(output_path: Path) -> Path:
    return output_path.with_suffix(".checkpoint")


class Checkpoint[State]:
    """A file next to the training's output, with the suffix `.checkpoint`. Only the main process writes it.

    Args:
        output_path: The file that the training will write.
        fingerprint: The training's settings. A checkpoint with another fingerprint is refused.
        components: The modules and optimizers to save, by the prefix of their keys.
        state_type: The dataclass of the trainer state.
    """

    def __init__(
        self,
        output_path: Path,
        fingerprint: Fingerprint,
        components: Mapping[str, nn.Module | Optimizer],
        state_type: type[State],
    ) -> None:
        self.output_path = output_path
        self.path = get_checkpoint_path(output_path)
        self.fingerprint = fingerprint
        self.components = components
        self._state_adapter = TypeAdapter(state_type)
        self._next_save_time = 0.0

    def restore(self) -> State:
        """Load the components and return the saved trainer state, or the default state if there is no checkpoint."""
        if not distributed.run_on_main_process(self._can_resume):
            return self._state_adapter.validate_python({})
        tensors, header = load_weights(self.path, CheckpointHeader)
        for name, component in self.components.items():
            prefix = f"{name}/"
            state_dict = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
            component.load_state_dict(state_dict)
        distributed.wait_for_all_ranks()  # The main process must not save before every rank has read the file.
        return self._state_adapter.validate_python(header.position)

    def _can_resume(self) -> bool:
        if not self.path.exists():
            require_replaceable(self.output_path)
            return False
        _, header = load_weights(self.path, CheckpointHeader)
        if differences := header.identity.find_differences(self.fingerprint):
            raise RlgcError(
                f"Checkpoint {self.path} is from a training with other {', '.join(differences)}. Repeat the "
                "original command to finish that training, pass another --out, or delete the checkpoint."
            )
        logger.warning(f"Resuming from {self.path}.")
        return True

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def save(self, state: State) -> None:
        if not distributed.is_main_process():
            return
        start_time = time.monotonic()
        tensors = {
            f"{name}/{key}": tensor
            for name, component in self.components.items()
            for key, tensor in component.state_dict().items()
        }
        stored_state = self._state_adapter.dump_python(state, mode="json", by_alias=True)
        save_weights(self.path, tensors, CheckpointHeader(identity=self.fingerprint, position=stored_state))
        save_seconds = time.monotonic() - start_time
        self._next_save_time = start_time + max(MIN_INTERVAL_SECONDS, save_seconds / MAX_TIME_FRACTION)

    def remove(self) -> None:
        if distributed.is_main_process():
            self.path.unlink(missing_ok=True)
