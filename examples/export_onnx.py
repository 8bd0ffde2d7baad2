"""Exports the bundled detector as model.onnx, for any batch and image size."""

import torch

import rlgc

network = rlgc.load_detector("reference", device="cpu").network
sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
torch.onnx.export(network, (torch.rand(2, 3, 250, 250),), "model.onnx", dynamic_shapes=(sizes,), external_data=False)
