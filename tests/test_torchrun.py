import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import toys
from conftest import NETWORK, TORCHRUN

import rlgc
from rlgc import distributed
from rlgc.data.synthesis.embedded import build_demo_forgeries
from rlgc.storage.headers import DetectorHeader
from rlgc.storage.weights import hash_weights, load_weights


def test_sharded_audit_equals_single_process_audit(process, monkeypatch):
    for index, sample in enumerate(build_demo_forgeries().select_forgeries()):
        directory = Path("data" if sample.name.startswith(("astronaut", "chelsea")) else "train")
        toys.save_image(directory / f"{index}.png", sample.image)
        toys.save_image(directory / f"{index}_mask.png", sample.mask)
    monkeypatch.delenv("OMP_NUM_THREADS")
    arguments = ("audit", "--detector", "reference", "--data", "data", "--train-data", "train", "--train-queries", 100)
    arguments += ("--attack", "rlgc", "--attack", "stripes", "--attack", "jpeg-75")
    assert process(*arguments, "--out", "single").returncode == 0
    result = process(*arguments, "--out", "sharded", processes=2)
    assert result.returncode == 0, result.stderr
    assert Path("single/results.csv").read_text() == Path("sharded/results.csv").read_text()
    single, sharded = (rlgc.load_policy(f"{run}/policies/rlgc.safetensors") for run in ("single", "sharded"))
    assert hash_weights(single.sub_policies) == hash_weights(sharded.sub_policies)
    assert all(Path(f"sharded/state/journal-{rank}.jsonl").stat().st_size for rank in (0, 1))


@pytest.fixture
def data_parallel_cli(process, train_data):
    """Runs a training command on two ranks, with `out.safetensors` as its output."""

    def run_command(*arguments):
        result = process(*arguments, "--data", train_data, "--out", "out.safetensors", processes=2)
        assert result.returncode == 0, result.stderr

    return run_command


def test_train_policy_runs_data_parallel(data_parallel_cli):
    data_parallel_cli("train-policy", "--detector", toys.get_spec("flatness"), "--train-queries", 900)
    training = rlgc.load_policy("out.safetensors").training
    assert training.cost.images <= 900
    assert training.log[-1].validation_f1 < 0.1


def test_train_detector_runs_data_parallel(data_parallel_cli):
    data_parallel_cli("train-detector", "--steps", 40, "--crop", 32)
    _, header = load_weights(Path("out.safetensors"), DetectorHeader)
    assert header.cost.crops == 2 * 40 * 16
    assert header.held_out_f1 > 0.7


def test_harden_runs_data_parallel(data_parallel_cli):
    options = "--steps", 12, "--learning-rate", 0.35, "--clean-allowance", 0.7, "--train-queries", 30
    data_parallel_cli("harden", "--detector", toys.get_spec("flatness"), *options)
    assert rlgc.load_detector("out.safetensors").network.tint < 3


def test_ranks_average_gradients_and_one_rank_of_a_users_job_audits_alone():
    Path("job.py").write_text(
        f"""
import sys, warnings
sys.path.insert(0, {str(toys.FILE.parent)!r})
import torch, rlgc, toys
from rlgc import distributed
from rlgc.optimization.optimizer import Optimizer

with distributed.join_process_group():
    rank = distributed.get_rank()
    layer = torch.nn.Linear(1, 1, bias=False)
    with warnings.catch_warnings(action="error", category=FutureWarning):
        optimizer = Optimizer(layer)
    optimizer.minimize_loss(optimizer.parallel_network(torch.tensor([[0.1 + 0.4 * rank]])).sum(), 0)
    assert abs(layer.weight.grad.item() - 0.3) < 1e-6
    if rank == 1:
        distributed._active_group.set(None)  # As in a job whose process group belongs to the user.
        run = rlgc.audit(toys.flatness(), toys.make_forgeries(3), "run", attacks="rlgc", train_queries=40)
        print("rows", len(run.results))
"""
    )
    command = [sys.executable, *TORCHRUN, "job.py"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | NETWORK, timeout=200)
    assert result.returncode == 0, result.stderr
    assert "rows 3" in result.stdout


@pytest.mark.parametrize(
    ("device", "other_gpu_id", "expected"),
    [("cuda:0", "gpu-1", True), ("cuda:0", "gpu-0", False), ("cuda:0", None, False), ("cpu", "gpu-1", False)],
)
def test_nccl_is_used_only_if_every_rank_has_its_own_gpu(monkeypatch, device, other_gpu_id, expected):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=f"gpu-{gpu.index}"))
    monkeypatch.setattr(distributed, "gather_objects", lambda gpu_id: [gpu_id, other_gpu_id])
    assert distributed.can_use_nccl(torch.device(device)) == expected
