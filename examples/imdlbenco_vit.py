"""IMDLBenCo's IML-ViT, small and with random weights. For a real audit, use size 1024 and load a checkpoint."""

from unittest.mock import patch

import torch

# IMDLBenCo imports fvcore, which calls torch.jit.script on two loss functions. PyTorch has removed it.
with patch.object(torch.jit, "script", lambda function: function, create=True):
    from IMDLBenCo.model_zoo import IML_ViT


def build() -> torch.nn.Module:
    torch.manual_seed(0)
    return IML_ViT(input_size=128, embed_dim=48, fpn_channels=16, mlp_embeding_dim=16)
