"""Finds a module's state dict in a checkpoint, under any nesting and key prefix, and loads it strictly."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rlgc.detectors.checkpoint_files import read_checkpoint
from rlgc.errors import RlgcError
from rlgc.progress import logger

CONVENTIONAL_KEYS = {"state_dict", "model_state_dict", "model_state", "model", "net", "network", "module"}
"""If several state dicts fit, as with a moving average of the weights, the one under these keys is loaded."""
WRAPPER_ATTRIBUTES = {"module", "_orig_mod"}
"""DataParallel, DistributedDataParallel and torch.compile insert these into keys."""
MAX_DEPTH = 3
"""Of the nesting, and of a key prefix."""
MAX_LISTED_KEYS = 20


@dataclass(frozen=True)
class _Match:
    """One state dict of a checkpoint, with its keys mapped onto those of the module."""

    location: tuple[str, ...]
    state_dict: Mapping[str, Any]
    module_keys: dict[str, str]
    """By checkpoint key."""

    @property
    def rank(self) -> tuple[int, bool]:
        return len(self.module_keys), CONVENTIONAL_KEYS.issuperset(self.location)


def _iterate_state_dicts(
    content: object, location: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Mapping[str, Any]]]:
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping) or len(location) > MAX_DEPTH:
        return
    if all(isinstance(key, str) for key in content) and any(isinstance(value, Tensor) for value in content.values()):
        yield location, content
    for key, value in content.items():
        yield from _iterate_state_dicts(value, (*location, str(key)))


def _index_keys(keys: Collection[str]) -> dict[tuple[str, ...], str]:
    """Return each key by its attribute names, without those of wrappers unless they tell two keys apart."""
    index = {tuple(name for name in key.split(".") if name not in WRAPPER_ATTRIBUTES): key for key in keys}
    return index if len(index) == len(keys) else {tuple(key.split(".")): key for key in keys}


def _map_keys(checkpoint_keys: Collection[str], module_keys: Collection[str]) -> dict[str, str]:
    """Return the module's key for each checkpoint key, under the pair of prefixes that matches the most keys.

    The checkpoint has a prefix if a Lightning module held the network, and the module if the factory wraps it.
    """
    sources, targets = _index_keys(checkpoint_keys), _index_keys(module_keys)
    source_prefixes = dict.fromkeys(names[:-1][:depth] for depth in range(MAX_DEPTH + 1) for names in sources)
    names_by_depth = map(set, zip(*(names[:-1] for names in targets), strict=False))
    shared_names = tuple(name for (name,) in takewhile(lambda names: len(names) == 1, names_by_depth))
    mappings = (
        {
            key: targets[renamed]
            for names, key in sources.items()
            if names[: len(prefix)] == prefix and (renamed := shared_names[:depth] + names[len(prefix) :]) in targets
        }
        for depth in range(len(shared_names) + 1)
        for prefix in source_prefixes
    )
    return max(mappings, key=len)


def _select_match(path: Path, module_keys: Collection[str]) -> _Match:
    matches = [
        _Match(location, state_dict, _map_keys(state_dict, module_keys))
        for location, state_dict in _iterate_state_dicts(read_checkpoint(path, "--weights"))
    ]
    if not matches:
        raise RlgcError(f"--weights {path} holds no state dict. Save it with torch.save(model.state_dict(), FILE).")
    best = max(matches, key=lambda match: match.rank)
    rivals = [match for match in matches if len(match.module_keys) == len(best.module_keys)]
    if best.module_keys and len(rivals) > 1:
        description = f"{path} holds several state dicts that fit: {', '.join('/'.join(m.location) for m in rivals)}."
        if sum(match.rank == best.rank for match in rivals) > 1:
            raise RlgcError(f"--weights {description} Save the one to load in a file of its own.")
        logger.warning(f"{description} Loading {'/'.join(best.location)}.")
    return best


def _describe_keys(kind: str, keys: list[str]) -> str:
    overflow = f" and {len(keys) - MAX_LISTED_KEYS} more" if len(keys) > MAX_LISTED_KEYS else ""
    return f"\n  {len(keys)} {kind} key(s): {', '.join(keys[:MAX_LISTED_KEYS])}{overflow}" if keys else ""


def load_checkpoint(network: nn.Module, path: Path) -> None:
    """Load the checkpoint at `path` into `network`. After an error, the caller must discard `network`."""
    module_state = network.state_dict(keep_vars=True)
    match = _select_match(path, module_state)
    renamed = {match.module_keys.get(key, key): value for key, value in match.state_dict.items()}
    load_error = ""
    try:
        missing_keys, unexpected_keys = network.load_state_dict(renamed, strict=False)
    except RuntimeError as error:  # It names the keys with another shape, but not the missing or unexpected ones.
        load_error = f" {str(error)[:2000]}"
        missing_keys = [key for key in module_state if key not in renamed]
        unexpected_keys = [key for key in renamed if key not in module_state]
    # A safetensors file holds a tied weight under only one of its keys.
    loaded_ids = {id(module_state[key]) for key in match.module_keys.values()}
    missing_keys = [key for key in missing_keys if id(module_state.get(key)) not in loaded_ids]
    if load_error or missing_keys or unexpected_keys:
        raise RlgcError(
            f"--weights {path} does not fit {type(network).__name__}:{load_error}"
            f"{_describe_keys('missing', missing_keys)}{_describe_keys('unexpected', unexpected_keys)}\n"
            "The factory must build the architecture that was trained, with the same arguments."
        )
