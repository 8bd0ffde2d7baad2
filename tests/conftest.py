import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import toys

from rlgc.cli import main

ROOT = Path(__file__).parents[1]
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The toy detectors and the exact comparisons assume a CPU.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"  # A caching proxy can be slow, and a much longer timeout overflows.
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
NETWORK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shared():
    """Reference material that is not part of the repository."""
    directory = ROOT.parent / "shared"
    if not (directory / "forgeries").is_dir():
        pytest.skip("no shared directory")
    return directory


@pytest.fixture
def data(tmp_path):
    return toys.write_dataset(tmp_path / "data", 5)


@pytest.fixture
def train_data(tmp_path):
    return toys.write_dataset(tmp_path / "train", 12, first=100)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["rlgc", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        captured = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=captured.out, err=captured.err)

    return run_command


@pytest.fixture
def process():
    """Runs the command line as a process of its own, or as two under torchrun."""

    def run_command(*arguments, processes=1, **environment):
        command = [sys.executable, *(TORCHRUN if processes > 1 else []), "-m", "rlgc", *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, env=os.environ | NETWORK | environment, timeout=300
        )

    return run_command
