"""The optimizer and the learning rate schedule of every training."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from rlgc.distributed import wrap_data_parallel
from rlgc.errors import RlgcError
from rlgc.tensors import get_device

WARMUP_FRACTION = 0.03
MAX_GRADIENT_NORM = 1.0


def compute_lr_factor(step: int, steps: int) -> float:
    """Return the learning rate multiplier: linear warmup, constant, then linear decay over the last half of `steps`."""
    warmup = (step + 1) / (WARMUP_FRACTION * steps)
    decay = 2 * (1 - step / steps)
    return min(warmup, 1, decay)


class Optimizer:
    """AdamW with gradient clipping. Compute losses with `parallel_network`, which averages gradients over the ranks.

    It uses PyTorch's functional AdamW on state of its own, which can be shared and saved before the first step.
    """

    def __init__(
        self,
        network: nn.Module,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        data_parallel: bool = True,
    ) -> None:
        self.network = network
        self.parallel_network = wrap_data_parallel(network) if data_parallel else network
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.betas = betas
        self.weight_decay = weight_decay
        self.fused = get_device(network).type in ("cpu", "cuda")
        self.states = [
            {
                "step": torch.zeros((), device=parameter.device if self.fused else "cpu"),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            for parameter in self.parameters
        ]

    def minimize_loss(self, loss: Tensor, learning_rate: float) -> None:
        """Backpropagate `loss` and update the parameters once."""
        self.network.zero_grad()
        loss.backward()
        self.apply_gradients(learning_rate)

    @torch.no_grad()
    def apply_gradients(self, learning_rate: float) -> None:
        """Clip the gradients that the parameters hold, and update the parameters."""
        gradient_norm = nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
        if not gradient_norm.isfinite():
            raise RlgcError("A training gradient is NaN or infinite. Train in float32, or with a lower learning rate.")
        self.update_parameters(learning_rate)

    def update_parameters(self, learning_rate: float) -> None:
        updates = [
            (parameter, parameter.grad, state)
            for parameter, state in zip(self.parameters, self.states, strict=True)
            if parameter.grad is not None
        ]
        adamw(
            params=[parameter for parameter, _, _ in updates],
            grads=[gradient for _, gradient, _ in updates],
            exp_avgs=[state["exp_avg"] for _, _, state in updates],
            exp_avg_sqs=[state["exp_avg_sq"] for _, _, state in updates],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for _, _, state in updates],
            fused=self.fused,
            amsgrad=False,
            beta1=self.betas[0],
            beta2=self.betas[1],
            lr=learning_rate,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def share_memory(self) -> None:
        """Move the network and Adam's state to shared memory, so that worker processes can update them."""
        self.network.share_memory()
        for tensor in self.state_dict().values():
            tensor.share_memory_()

    def state_dict(self) -> dict[str, Tensor]:
        """Return Adam's state as flat tensors, keyed `<parameter index>.<name>`."""
        return {f"{index}.{name}": tensor for index, state in enumerate(self.states) for name, tensor in state.items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(tensors[key])
