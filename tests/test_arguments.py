"""Argument parsing and progress estimates."""

from types import SimpleNamespace

import pytest

import rlgc
from rlgc import progress
from rlgc.arguments import get_signature, parse_epsilon


@pytest.mark.parametrize("epsilon", [4, 4.0, "4", "4/255", 4 / 255, " 4 / 255.0 "])
def test_epsilon_is_parsed_in_8_bit_values(epsilon):
    assert parse_epsilon(epsilon) == 4


@pytest.mark.parametrize("epsilon", [0, 256, 0.03, 1e-9, 4.5 / 255, "4/256", "4/", "0.5/255", "nan", "four", None])
def test_invalid_epsilon_raises(epsilon):
    with pytest.raises(rlgc.RlgcError, match="--epsilon"):
        parse_epsilon(epsilon)


def test_signature_allows_undefined_annotations():
    def inpaint_image(image: OnlyForTypeChecking, mask=None):  # noqa: F821
        return image

    assert list(get_signature(inpaint_image).parameters) == ["image", "mask"]


def test_eta_counts_down_between_updates_and_rises_when_overdue(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    tracker = progress.ProgressTracker()
    tracker("Attacking", 0, 40)
    clock.seconds = 20
    tracker("Attacking", 10, 40)
    for clock.seconds, expected in ((20, 60), (30, 50), (40, 40), (70, 70)):
        assert f"10 of 40, about {expected} s left" in str(tracker)
