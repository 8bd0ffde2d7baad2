import json

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
import toys
from conftest import ROOT
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset

import rlgc

PAIRS = [*toys.make_forgeries(3), (toys.make_authentic_image(0)[0], np.zeros((64, 64), bool))]
IMAGES = torch.tensor(np.stack([image for image, _ in PAIRS])).permute(0, 3, 1, 2)
MASKS = torch.tensor(np.stack([mask for _, mask in PAIRS]))[:, None]


class UnboundedDataset(Dataset):
    def __len__(self):
        return len(PAIRS)

    def __getitem__(self, index):
        return {"image": IMAGES[index % 4] / 255, "mask": MASKS[index % 4].float(), "label": 1}


@pytest.mark.parametrize(
    "data",
    [
        (IMAGES, MASKS),
        (IMAGES.double().requires_grad_() / 255, MASKS[:, 0].long()),
        (IMAGES.float(), 0.1 + 0.8 * MASKS),
        TensorDataset(IMAGES / 255, MASKS.to(torch.uint8) * 255, torch.ones(4)),
        UnboundedDataset(),
        DataLoader(UnboundedDataset(), 3),
        [(Image.fromarray(image), Image.fromarray(mask)) for image, mask in PAIRS],
    ],
)
def test_tensors_load_like_arrays(data):
    assert rlgc.load_data(data).digest == rlgc.load_data(PAIRS).digest


def test_normalized_tensors_are_refused():
    with pytest.raises(rlgc.RlgcError, match=r"(?i)normali[sz]"):
        rlgc.load_data((IMAGES / 127.5 - 1, MASKS))


def test_data_frame_matches_csv_files():
    frame = rlgc.audit(toys.flatness(), PAIRS, "run", attacks=["noise", "blur-3"]).to_frame()
    stored = pd.concat([pd.read_csv(f"run/{name}.csv") for name in ("results", "untouched")])
    assert list(frame.columns) == list(stored.columns)
    assert list(frame.outcome) == list(stored.outcome)
    assert np.allclose(frame.kappa, stored.kappa, equal_nan=True)


def test_notebook_view_escapes_names():
    output = rlgc.audit(toys.flatness(), PAIRS, attacks="noise", name="<script>")._repr_html_()
    assert "&lt;script&gt;" in output
    assert "<script>" not in output


def test_example_notebook_shows_progress_verdict_frame_and_plot():
    notebook, updates = nbformat.read(ROOT / "examples" / "audit.ipynb", 4), []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, cell, index):
            updates.append(json.dumps(message["content"].get("data", "")))
            return super().process_message(message, cell, index)

    Client(notebook, timeout=280, kernel_name="python3").execute()
    output = " ".join(updates)
    assert all(part in output for part in ("<progress", "detector calls", "Clean: kappa", "dataframe", "image/png"))
