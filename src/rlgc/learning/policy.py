"""Attack policies and their files."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from rlgc.devices import seed_torch
from rlgc.files import StrPath
from rlgc.learning.environment import State
from rlgc.learning.paired.network import PairedNetwork
from rlgc.learning.paper.actions import decode_actions, sample_action_indices
from rlgc.learning.paper.compact import CompactActorCritic
from rlgc.learning.paper.efficientnet import EfficientActorCritic
from rlgc.learning.paper.repair import RepairedActorCritic
from rlgc.metrics import THRESHOLD
from rlgc.storage.headers import PolicyConfig, PolicyHeader, PolicyTraining
from rlgc.storage.weights import BUNDLED, load_state_dict, load_weights, save_weights
from rlgc.tensors import apply_box_blur, to_channels_last

BUNDLED_POLICY = BUNDLED / "policy.safetensors"
BUNDLED_POLICIES = {"hide": BUNDLED_POLICY, "flood": BUNDLED / "policy-flood.safetensors"}
PAIRED = PolicyConfig(textures=4, context=32)
COMPACT_PAPER = PolicyConfig(method="paper", width=32, stride=1)


def build_sub_policy(config: PolicyConfig, seed: int = 0, pretrained: bool = False) -> nn.Module:
    """Return an untrained network for `config`. With `pretrained`, an encoder starts from its ImageNet weights."""
    with seed_torch(seed):
        if config.method == "paired":
            return to_channels_last(PairedNetwork(config))
        network = (
            EfficientActorCritic(config.encoder, pretrained) if config.encoder else CompactActorCritic(config.width)
        )
        return to_channels_last(RepairedActorCritic(network, config.repair_period) if config.repair_period else network)


@dataclass(eq=False)
class Policy:
    config: PolicyConfig
    sub_policies: nn.ModuleList
    """Networks that produce different kinds of perturbation, in the order in which an attack tries them."""
    training: PolicyTraining | None = None

    @classmethod
    def untrained(cls, config: PolicyConfig, seed: int = 0, pretrained: bool = False) -> Policy:
        """Return a policy with one newly initialized sub-policy."""
        return cls(config, nn.ModuleList([build_sub_policy(config, seed, pretrained)]).eval())

    @property
    def attack(self) -> str:
        """The name of the attack that uses this policy."""
        if self.config.method == "paper":
            return "rlgc-paper"
        return "rlgc" if self.config.goal == "hide" else "rlgc-flood"

    def with_sub_policies(self, sub_policies: Iterable[nn.Module]) -> Policy:
        return Policy(self.config, nn.ModuleList(sub_policies))

    @torch.no_grad()
    def act(self, state: State, generator: torch.Generator, sub_policy_index: int = 0) -> Tensor:
        """Return N×3×H×W integer-valued actions. Only the paper's policies are stochastic and use `generator`."""
        network = self.sub_policies[sub_policy_index]
        output, _ = network(state)
        if not isinstance(network, PairedNetwork):
            return decode_actions(sample_action_indices(output, generator))
        predicted_positive = (state.observed_prediction > THRESHOLD).float()
        near_positive = apply_box_blur(predicted_positive, self.config.alert_side) > 1e-3
        return network.quantize_actions(output, state) * near_positive

    def save(self, path: StrPath) -> None:
        header = PolicyHeader(blueprint=self.config, styles=len(self.sub_policies), training=self.training)
        save_weights(Path(path), self.sub_policies.state_dict(), header)


@torch.inference_mode(False)
def load_policy(source: StrPath | Policy = BUNDLED_POLICY) -> Policy:
    """Load an attack policy.

    Args:
        source: A file from `train_policy` or from a run's `policies` directory. By default, the bundled policy.
    """
    if isinstance(source, Policy):
        return source
    tensors, header = load_weights(Path(source), PolicyHeader)
    sub_policies = nn.ModuleList(build_sub_policy(header.blueprint) for _ in range(header.styles))
    load_state_dict(sub_policies, tensors, Path(source))
    return Policy(header.blueprint, sub_policies.eval(), header.training)
