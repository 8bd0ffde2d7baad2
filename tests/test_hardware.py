"""GPUs and Windows, as far as they can be simulated on a CPU."""

import json
import ntpath
import os
import shutil
import zipfile
from itertools import permutations
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toys
from torch import nn

import rlgc
from rlgc import devices
from rlgc.detectors.checks.sizes import describe_failure
from rlgc.detectors.loading import describe_origin
from rlgc.detectors.runtimes import OnnxModel
from rlgc.errors import DetectorCrash
from rlgc.files import count_common_parts
from rlgc.storage.weights import hash_weights

DATA = toys.make_forgeries(6)


def test_training_needs_no_foreach_kernels(monkeypatch):
    """MPS has none."""
    monkeypatch.setattr(torch.nn.utils.clip_grad, "_has_foreach_support", lambda *arguments: False)
    monkeypatch.setattr(torch.nn.utils.clip_grad, "_device_has_foreach_support", lambda *arguments: False)
    assert rlgc.train_policy(toys.flatness(), DATA, train_queries=100).training.log[-1].episodes


@pytest.mark.parametrize(
    ("device", "cause", "is_advised"),
    [
        ("cuda:0", "Expected all tensors to be on the same device, but found at least two devices", True),
        ("cuda:0", "Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should be the same", True),
        ("cuda:0", "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy the tensor", True),
        ("cuda:0", "list index out of range", False),
        ("cpu", "Input type (double) and bias type (float) should be the same", False),
    ],
)
def test_failure_on_a_gpu_names_tensors_on_the_cpu(device, cause, is_advised):
    detector = SimpleNamespace(device=torch.device(device), io_config=SimpleNamespace(resize=True))
    message = describe_failure(detector, rlgc.load_data(DATA)[0], DetectorCrash(cause))
    assert cause in message
    assert ("--device cpu" in message) == is_advised


PRECISION_SETTINGS = (
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cuda.matmul.allow_tf32 = True",
    "backends.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
)


def get_effective_precisions():
    backends = torch.backends
    operators = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    return tuple(operator.fp32_precision for operator in operators)


@pytest.fixture
def default_precision():
    state = torch.backends._get_fp32_precision_state()
    yield state
    torch.backends._set_fp32_precision_state(state)


def test_any_mix_of_tf32_settings_is_disabled_and_restored(default_precision):
    def observe_settings(statements, disable_tf32):
        torch.backends._set_fp32_precision_state(default_precision)
        exec("\n".join(statements), {"torch": torch, "backends": torch.backends})
        if disable_tf32:
            with devices.disable_tf32():
                assert set(get_effective_precisions()) == {"ieee"}, statements
        observations = [torch.backends._get_fp32_precision_state(), get_effective_precisions()]
        torch.backends.fp32_precision = "ieee"  # An inherited setting must still follow its parent.
        return [*observations, get_effective_precisions()]

    for length in range(4):
        for statements in permutations(PRECISION_SETTINGS, length):
            assert observe_settings(statements, True) == observe_settings(statements, False), statements


def test_tf32_is_disabled_in_forward_and_backward_passes(default_precision):
    module, observations = toys.flatness(), set()
    torch.backends.fp32_precision = "tf32"

    def record_settings(*arguments):
        observations.add((*set(get_effective_precisions()), torch.backends.cudnn.deterministic))

    module.register_forward_hook(record_settings)
    module.register_full_backward_hook(record_settings)
    rlgc.audit(module, DATA[:1], attacks="pgd")
    rlgc.load_detector(module)(DATA[0][0])
    assert observations == {("ieee", True)}
    assert set(get_effective_precisions()) == {"tf32"}


def test_model_may_use_legacy_precision_api(default_precision):
    def predict_map(images):
        with torch.backends.cudnn.flags(enabled=False):
            return images[:, :1] * (torch.get_float32_matmul_precision() == "highest")

    torch.set_float32_matmul_precision("high")
    assert rlgc.load_detector(toys.FunctionModule(predict_map))(DATA[0][0]).any()


@pytest.mark.filterwarnings("ignore")
def test_onnx_warns_if_it_cannot_use_cuda(caplog):
    torch.onnx.export(nn.Sigmoid().eval(), (torch.zeros(1, 3, 8, 8),), "model.onnx", verbose=False)
    OnnxModel(Path("model.onnx"), torch.device("cpu"))
    assert "onnxruntime-gpu" not in caplog.text
    OnnxModel(Path("model.onnx"), torch.device("cuda:0"))
    assert "runs on the CPU, not on cuda:0" in caplog.text


def test_policy_training_ignores_callers_autocast():
    def train_and_hash_policy():
        return hash_weights(rlgc.train_policy(toys.flatness(), DATA, train_queries=60).sub_policies)

    with torch.autocast("cpu"):
        digest = train_and_hash_policy()
    assert digest == train_and_hash_policy()


def test_reduced_precision_does_not_cache_weights_inside_callers_autocast(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    layer, outputs = nn.Linear(1, 1), []
    with torch.autocast("cpu", enabled=False):
        for _ in range(2):
            with devices.use_reduced_precision(torch.device("cpu"), on_cpu=True):
                outputs.append(layer(torch.ones(1)))
            layer.weight.data += 1
    assert (outputs[0].dtype, (outputs[1] - outputs[0]).item()) == (torch.bfloat16, pytest.approx(1, abs=0.05))


@pytest.mark.parametrize(
    ("features", "expected"), [("avx512_bf16 sse4a", True), ("avx512_bf16", False), ("sse4a", False)]
)
def test_cpu_bfloat16_is_used_only_where_it_is_fast(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    with devices.use_reduced_precision(torch.device("cpu"), on_cpu=True):
        assert torch.is_autocast_enabled("cpu") == expected


def test_gpu_is_current_before_factory_runs(monkeypatch):
    Path("model.py").write_text(
        "import torch\ndef build():\n  assert torch.current == ['cuda:1']\n  return lambda image: 0"
    )
    monkeypatch.setattr(torch, "current", [], raising=False)
    monkeypatch.setattr(torch, "zeros", lambda size, device: SimpleNamespace(device=torch.device(device)))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: torch.current.append(str(device)))
    rlgc.load_detector("model.py:build", device="cuda:1")
    assert torch.current == ["cuda:1"]


def test_program_exported_on_gpu_with_extra_files_loads_on_cpu():
    module = nn.Sequential(
        nn.Conv2d(3, 3, 1), toys.FunctionModule(lambda x: x[:, :1].sigmoid() * torch.ones(64, device=x.device))
    )
    extra = {"my_config.json": "not JSON", "notes.pt": "not tensors"}
    torch.export.save(torch.export.export(module, (torch.rand(1, 3, 64, 64),)), "cpu.pt2", extra_files=extra)
    device_count = 0
    with zipfile.ZipFile("cpu.pt2") as source, zipfile.ZipFile("gpu.pt2", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(".json") and "extra" not in name:
                text = json.dumps(json.loads(content))
                device_count += text.count(cpu := '"type": "cpu", "index": null')
                content = text.replace(cpu, '"type": "cuda", "index": 0')
            target.writestr(name, content)
    assert device_count > 3
    assert np.allclose(rlgc.load_detector("gpu.pt2", device="cpu")(DATA[0][0]), rlgc.load_detector(module)(DATA[0][0]))


def test_common_prefix_is_empty_across_drives():
    assert count_common_parts([PureWindowsPath("C:/a/b"), PureWindowsPath("D:/a/b")]) == 0
    assert count_common_parts([PureWindowsPath("C:/a/b"), PureWindowsPath("C:/a/c/b")]) == 2


def test_weights_header_uses_absolute_path_across_drives(monkeypatch):
    shutil.copy(toys.FILE, "model.py")
    detector, weights_path = rlgc.load_detector("model.py:flatness"), Path("weights/hardened.safetensors")
    assert describe_origin(detector, weights_path).base == "../model.py:flatness"
    monkeypatch.setattr(os.path, "relpath", lambda *paths: ntpath.relpath("C:/a", "D:/b"))
    assert describe_origin(detector, weights_path).base == f"{Path('model.py').resolve()}:flatness"
