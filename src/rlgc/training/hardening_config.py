"""The hyperparameters of hardening. Field names are keywords of `rlgc.harden`, and are stored with the weights."""

from dataclasses import dataclass, field

from rlgc.training.class_balance import ClassBalance


@dataclass(frozen=True)
class ValidationConfig:
    """How weights are evaluated during hardening."""

    images: int = 64
    """The maximum number of validation forgeries, and of authentic validation images, unless the user gives them."""
    attacked_images: int = 12
    """How many of the forgeries get a gradient attack."""
    attack_steps: int = 5
    false_alarm_allowance: float | None = None
    """The tolerated increase of the pixel-level false positive rate. By default it follows `clean_allowance`."""


@dataclass(frozen=True)
class Hardening:
    steps: int = 1000
    epsilon: int = 4
    seed: int = 0
    batch: int = 4
    """Crops per step and rank."""
    crop: int | None = None
    clean_allowance: float = 0.1
    """The tolerated drop of clean kappa on held-out images. On validation images it bounds two more metrics."""
    learning_rate: float | None = None
    relative_rate: float = 0.01
    """The default learning rate relative to the weight scale, which can differ tenfold between two ResNets."""
    attack_steps: int = 2
    attacked_share: float = 0.9
    """The fraction of crops with a gradient attack."""
    ramp: float = 0.1
    """The fraction of the steps over which epsilon warms up."""
    balance: ClassBalance = field(default_factory=lambda: ClassBalance(dice_weight=1))
    score_weight: float = 0.2
    """The weight of the image-level score's loss."""
    guard: ValidationConfig = field(default_factory=ValidationConfig)
    guard_rounds: int = 5
    """The number of validations during training."""
    held_out_images: int = 200
    """The maximum number of forgeries, and of authentic images, that are held out for the acceptance test."""
    proof_images: int = 60
    """The maximum number of those forgeries, and of those authentic images, in the two final audits."""

    def get_false_positive_allowance(self) -> float:
        if self.guard.false_alarm_allowance is None:
            return max(0.02, self.clean_allowance / 5)
        return self.guard.false_alarm_allowance
