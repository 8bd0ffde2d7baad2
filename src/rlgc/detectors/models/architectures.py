"""The registry of built-in networks, by architecture name."""

from collections.abc import Callable

from torch import nn

from rlgc.detectors.models.bounded import BoundedNet
from rlgc.detectors.models.cascade import Cascade
from rlgc.detectors.models.hpfcn import HPFCN
from rlgc.detectors.models.iidnet import IIDNet
from rlgc.detectors.models.unet import UNet
from rlgc.devices import seed_torch
from rlgc.tensors import to_channels_last

NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "hpfcn": HPFCN,
    "unet": UNet,
    "cascade": Cascade,
    "bounded": BoundedNet,
    "iidnet": IIDNet,
    "iidnet-published": lambda: IIDNet(constrained=False),
}


def build_network(arch: str, seed: int = 0) -> nn.Module:
    """Return the network named `arch`, with its weights initialized from `seed`."""
    with seed_torch(seed):
        return to_channels_last(NETWORKS[arch]())
