from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from torch import nn

import rlgc
from rlgc.optimization import checkpoints
from rlgc.optimization.optimizer import Optimizer
from rlgc.optimization.trainer import Trainer, TrainerState
from rlgc.storage.base import Fingerprint


@dataclass
class RegressionState(TrainerState):
    validated_steps: list[int] = field(default_factory=list)


class RegressionTrainer(Trainer[RegressionState]):
    """Fits a line to random points for 10 steps, and validates after every fourth."""

    def __init__(self, name, seed=0):
        super().__init__(RegressionState(), stage="Fitting", total=10, seed=seed)
        self.layer = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.layer.weight)
        self.optimizer = Optimizer(self.layer)
        self.inputs = []
        components = {"layer": self.layer, "optimizer": self.optimizer}
        self.enable_checkpoints(Path(f"{name}.safetensors"), Fingerprint(settings={"seed": seed}), components)

    def train_step(self, seed):
        point = torch.randn(1)
        self.inputs.append(point.item())
        self.optimizer.minimize_loss((self.layer(point) - 2 * point).square().sum(), 0.1)

    def is_validation_due(self):
        return self.state.step % 4 == 0

    def run_validation(self):
        self.state.validated_steps.append(self.state.step)


@pytest.fixture
def interrupted_trainer(monkeypatch):
    """A trainer named `interrupted` that stopped after step 6, with a checkpoint at every step."""
    monkeypatch.setattr(checkpoints.Checkpoint, "is_due", lambda checkpoint: True)

    def interrupt_training(stage, completed, total):
        if completed == 6:
            raise KeyboardInterrupt

    trainer = RegressionTrainer("interrupted")
    with pytest.raises(KeyboardInterrupt):
        trainer.train(interrupt_training)
    return trainer


def test_resumed_training_equals_uninterrupted_training(interrupted_trainer):
    expected, resumed = RegressionTrainer("uninterrupted"), RegressionTrainer("interrupted")
    assert resumed.state.seconds == interrupted_trainer.state.seconds
    expected.train()
    resumed.train()
    assert interrupted_trainer.inputs + resumed.inputs == expected.inputs
    assert len(set(expected.inputs)) == 10
    assert resumed.layer.weight.item() == expected.layer.weight.item() != 0
    assert resumed.state.validated_steps == expected.state.validated_steps == [4, 8]
    resumed.remove_checkpoint()
    assert not Path("interrupted.checkpoint").exists()


def test_checkpoint_with_other_settings_is_refused(interrupted_trainer):
    with pytest.raises(rlgc.RlgcError, match=r"interrupted\.checkpoint .* other seed"):
        RegressionTrainer("interrupted", seed=1)


def test_training_preserves_the_callers_random_state():
    trainer = RegressionTrainer("line")
    random_state = torch.get_rng_state()
    trainer.train()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_nan_gradient_raises():
    layer = nn.Linear(1, 1)
    with pytest.raises(rlgc.RlgcError, match="NaN"):
        Optimizer(layer).minimize_loss(layer(torch.full((1,), torch.nan)).sum(), 0.1)
