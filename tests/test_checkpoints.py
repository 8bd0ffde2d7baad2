"""`--weights`: checkpoints as training scripts save them."""

import argparse
import hashlib
import pickle
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
import toys
from safetensors.torch import save_file, save_model
from torch import nn

import rlgc
from rlgc.learning.workers import _make_detector_factory
from rlgc.storage.headers import DetectorHeader
from rlgc.storage.weights import load_weights


def build_network(width=4):
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.Conv2d(width, 1, 1), nn.Sigmoid())


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_loads(path, state, network=None):
    loaded = rlgc.load_detector(network or build_network(), weights=path).network.state_dict()
    torch.testing.assert_close(list(loaded.values()), list(state.values()), rtol=0, atol=0)


def build_training_state(state):
    network = build_network()
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.rand(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    return {
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, output=Path("runs"), device=torch.device("cpu")),
        "best_f1": np.float64(0.7),
        "losses": np.arange(3.0),
        "loss": torch.tensor(0.1),
        "model": add_prefix("module.", state),
    }


LAYOUTS = {
    "bare": lambda state: state,
    "data-parallel": lambda state: {"state_dict": add_prefix("module.", state), "epoch": 3},
    "compiled": lambda state: {"net": add_prefix("_orig_mod.module.", state)},
    "compiled-layer": lambda state: {key.replace("0.", "0._orig_mod."): value for key, value in state.items()},
    "lightning": lambda state: {"state_dict": add_prefix("detector.net.", state), "hyper_parameters": {"lr": 0.1}},
    "nested": lambda state: {"trainer": {"generator": state}},
    "list": lambda state: [state, 12],
    "moving-average": lambda state: {"model_ema": build_network().state_dict(), "model": state},
    "no-batch-count": lambda state: {key: value for key, value in state.items() if "num_batches" not in key},
    "training-state": build_training_state,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpoint_layout_loads(layout):
    state = build_network().state_dict()
    torch.save(LAYOUTS[layout](state), "best.ckpt")
    assert_loads("best.ckpt", state)


def test_checkpoint_with_numpy_1_values_loads():
    state = build_network().state_dict()
    torch.save(build_training_state(state), "numpy2.pth")
    with ZipFile("numpy2.pth") as source, ZipFile("best.pth", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core", b"numpy.core"))
    assert_loads("best.pth", state)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda network: nn.Sequential(network, nn.Identity())])
def test_safetensors_file_loads_into_wrapped_module(wrap):
    state = build_network().state_dict()
    save_file(add_prefix("model.", state), "best.safetensors")
    assert_loads("best.safetensors", state, wrap(build_network()))


def test_tied_weights_load_from_safetensors():
    def build_tied():
        layer = nn.Conv2d(3, 3, 1)
        return nn.Sequential(layer, layer)

    trained = build_tied()
    save_model(trained, "best.safetensors")
    assert_loads("best.safetensors", trained.state_dict(), build_tied())


class WritesFile:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


def save_edited(edit):
    return lambda path: torch.save(edit(build_network().state_dict()), path)


FAULTS = {
    "missing key(s): 2.bias": save_edited(lambda state: {k: v for k, v in state.items() if k != "2.bias"}),
    "unexpected key(s): head.bias": save_edited(lambda state: state | {"head.bias": torch.zeros(1)}),
    "unexpected key(s): teacher.0.weight": save_edited(lambda s: add_prefix("student.", s) | add_prefix("teacher.", s)),
    "size mismatch for 0.weight": lambda path: torch.save(build_network(5).state_dict(), path),
    "fit: student, teacher": save_edited(lambda state: {"student": state, "teacher": state}),
    "holds no state dict": lambda path: torch.save({"epoch": 1}, path),
    "pickled torch.nn.modules.container.Sequential": lambda path: torch.save(build_network(), path),
    "could run code": save_edited(lambda state: {"model": state, "hook": WritesFile()}),
    "pickle protocol": lambda path: torch.save(build_network().state_dict(), path, pickle_protocol=4),
    "before PyTorch 1.6": lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "web page": lambda path: path.write_text("<!DOCTYPE html><title>Quota exceeded</title>"),
    "truncated": lambda path: path.write_bytes(b""),
    "there is no file": lambda path: None,
}


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("expected", FAULTS)
def test_faulty_checkpoint_exits_2_and_names_cause(cli, expected):
    FAULTS[expected](Path("best.pth"))
    result = cli("check", "--detector", f"{__file__}:build_network", "--weights", "best.pth")
    assert (result.code, Path("executed").exists()) == (2, False)
    assert expected in result.err


@pytest.mark.parametrize("expected", ["before PyTorch 1.6", "could run code", "Git LFS", "web page", "truncated"])
def test_iidnet_spec_names_same_cause_as_weights_option(expected):
    FAULTS[expected](Path("best.pth"))
    with pytest.raises(rlgc.RlgcError, match=f"--detector .*best.pth .*{expected}"):
        rlgc.load_detector("iidnet:best.pth")
    assert not Path("executed").exists()


@pytest.mark.parametrize("content", [{"epoch": 1}, torch.zeros(1)])
def test_iidnet_spec_rejects_checkpoint_that_is_not_a_state_dict(content):
    torch.save(content, "best.pth")
    with pytest.raises(rlgc.RlgcError, match="not a bare state dict"):
        rlgc.load_detector("iidnet:best.pth")


def test_shape_mismatch_does_not_suppress_missing_and_unexpected_keys():
    state_dict = build_network(5).state_dict()
    state_dict["head.bias"] = state_dict.pop("2.bias")
    torch.save(state_dict, "best.pth")
    with pytest.raises(rlgc.RlgcError) as raised:
        rlgc.load_detector(build_network(), weights="best.pth")
    for expected in ("size mismatch for 0.weight", "missing key(s): 2.bias", "unexpected key(s): head.bias"):
        assert expected in str(raised.value)


def test_module_of_caller_keeps_its_weights():
    module = toys.Flatness(1.0)
    torch.save({"tint": torch.tensor(2.0)}, "good.pth")
    torch.save({"tint": torch.tensor(2.0), "other": torch.tensor(0.0)}, "bad.pth")
    for spec in (module, rlgc.load_detector(module)):
        assert rlgc.load_detector(spec, weights="good.pth").network.tint == 2
        with pytest.raises(rlgc.RlgcError, match="other"):
            rlgc.load_detector(spec, weights="bad.pth")
    assert module.tint == 1
    with pytest.raises(rlgc.RlgcError, match=r"needs a torch\.nn\.Module"):
        rlgc.load_detector(toys.build_function(), weights="good.pth")
    with pytest.raises(rlgc.RlgcError, match="Pass it as --weights"):
        rlgc.load_detector("good.pth")


def test_toml_names_weights_and_keyword_overrides_them():
    Path("model").mkdir()
    Path("model/detector.toml").write_text(f"detector = '{toys.get_spec('flatness')}'\nweights = 'best.pth'")
    torch.save({"tint": torch.tensor(2.0)}, "other.pth")
    assert rlgc.load_detector("model/detector.toml", weights="other.pth").network.tint == 2
    torch.save({"tint": torch.tensor(1.0)}, "model/best.pth")
    assert rlgc.load_detector("model/detector.toml").network.tint == 1


def test_rollout_worker_rebuilds_detector_with_its_weights():
    torch.save({"tint": torch.tensor(2.0)}, "best.pth")
    factory = _make_detector_factory(rlgc.load_detector(toys.get_spec("flatness"), weights="best.pth"))
    assert pickle.loads(pickle.dumps(factory))().network.tint == 2


def test_audit_uses_weights_and_resumes_only_with_equal_ones(cli, data):
    def run_audit(weights, tint):
        torch.save({"module.tint": torch.tensor(tint)}, weights)
        options = "--data", data, "--out", "run", "--attack", "fgsm"
        return cli("audit", "--detector", toys.get_spec("flatness"), "--weights", weights, *options)

    assert "ASR 0%" in run_audit("best.pth", 0.0).out
    assert rlgc.load_run("run").record.settings.weights.path == "best.pth"
    assert "Reusing" in run_audit("copy.pth", 0.0).out
    changed = run_audit("best.pth", 1e-6)
    assert (changed.code, "differs in: detector" in changed.err) == (2, True)


def test_harden_starts_from_weights_and_records_them(cli, train_data):
    torch.save({"module.tint": torch.tensor(1.0)}, "best.pth")
    digest = hashlib.sha256(Path("best.pth").read_bytes()).hexdigest()
    options = "--data", train_data, "--out", "hardened.safetensors", "--steps", 2, "--learning-rate", 0.3
    options += "--clean-allowance", 0.7, "--no-audits"
    assert cli("harden", "--detector", toys.get_spec("flatness"), "--weights", "best.pth", *options).code == 0
    _, header = load_weights(Path("hardened.safetensors"), DetectorHeader)
    assert dict(header.initial_weights) == {"path": "best.pth", "sha256": digest}
    Path("best.pth").unlink()
    assert rlgc.load_detector("hardened.safetensors").network.tint.item() == pytest.approx(0.4, abs=0.1)


def test_train_policy_takes_weights(cli, train_data):
    torch.save({"other": torch.tensor(1.0)}, "best.pth")
    options = "--weights", "best.pth", "--data", train_data, "--out", "policy.safetensors"
    assert "missing key(s): tint" in cli("train-policy", "--detector", toys.get_spec("flatness"), *options).err
