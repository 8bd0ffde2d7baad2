"""The batched engine: batch sizes, per-image enforcement, rescoring and interruption."""

import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toys
from PIL import Image

import rlgc
from rlgc.attacks import Entry
from rlgc.attacks.base import BatchQuery, InvalidQueryError, PerturbationAttack
from rlgc.detectors import tuning
from rlgc.storage.result_log import ResultLog

ATTACKS = ["jpeg-75", "resize-50", "rlgc", "rlgc-flood", "noise", "stripes", "square", "pgd", "pgd-hide"]


class BatchDependentFlatness(toys.Flatness):
    """Its output varies by 1e-6 with the batch size, as a GPU's does. It records each call."""

    def __init__(self, tint=3.0, max_batch_size=None):
        super().__init__(tint)
        self.max_batch_size = max_batch_size
        self.batch_sizes = {False: [], True: []}

    def forward(self, images):
        self.batch_sizes[images.requires_grad].append(len(images))
        if self.max_batch_size and len(images) > self.max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(images) * (1 - 1e-6 / len(images))


def summarize_rows(run):
    return [(row.image, row.attack, row.outcome, row.queries, row.gradients) for row in (*run.results, *run.untouched)]


def test_calls_hold_at_least_12_images_on_average():
    module = BatchDependentFlatness()
    rlgc.audit(module, toys.make_forgeries(40), batch_size=32, train_queries=600)
    for batch_sizes in module.batch_sizes.values():
        assert np.mean(batch_sizes) >= 12
        assert max(batch_sizes) == 32


def test_results_do_not_depend_on_batch_size_or_mixed_sizes():
    data = [toys.make_forgery(seed, 64 + 8 * (seed % 3), 64) for seed in range(9)] + [toys.make_authentic_image(0)]
    modules = {batch_size: BatchDependentFlatness(1.2) for batch_size in (1, 2, 32)}
    single, *batched = (
        rlgc.audit(module, data, attacks=ATTACKS, steps=6, train_queries=0, batch_size=batch_size)
        for batch_size, module in modules.items()
    )
    assert all(summarize_rows(run) == summarize_rows(single) for run in batched)
    assert len({row.outcome for row in single.results}) > 2
    assert [max(module.batch_sizes[False]) for module in modules.values()][:2] == [1, 2]


def test_finished_images_leave_and_waiting_images_take_their_slots():
    """The first image never succeeds. The others do at once, and must not wait for its budget to end."""
    data, vulnerable, robust, calls = toys.make_forgeries(12), toys.flatness(), toys.build_robust_module(), []
    first_image = torch.tensor(data[0][0]).permute(2, 0, 1) / 255

    def predict(images):
        is_first = (images - first_image).abs().amax((1, 2, 3), keepdim=True) < 0.05
        calls.append(is_first.flatten().tolist())
        return torch.where(is_first, robust(images), vulnerable(images))

    def add_tint(target):
        while True:
            yield target.changed_by(np.array([0, 0, 4]))

    run = rlgc.audit(toys.FunctionModule(predict), data, attacks=Entry(add_tint), queries=60, batch_size=4)
    assert [row.queries for row in run.results] == [60] + [2] * 11
    assert all(call == [True] for call in calls[-22:-2])


def test_batch_size_halves_on_out_of_memory():
    module, data = BatchDependentFlatness(max_batch_size=5), toys.make_forgeries(20)
    options = {"attacks": ["noise", "pgd-hide"], "steps": 6, "batch_size": 16}
    assert summarize_rows(rlgc.audit(module, data, **options)) == summarize_rows(
        rlgc.audit(toys.flatness(), data, **options)
    )
    for batch_sizes in module.batch_sizes.values():
        assert 0 < sum(size > 5 for size in batch_sizes) <= 4
        assert 4 in batch_sizes


@pytest.mark.parametrize(("latency", "seconds_per_image", "expected"), [(0.02, 0, 64), (0.001, 0.02, 1)])
def test_automatic_batch_size_grows_only_with_throughput(monkeypatch, latency, seconds_per_image, expected):
    clock, module = [0.0], toys.flatness()

    def predict(images):
        clock[0] += latency + seconds_per_image * len(images)
        return module(images)

    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    detector = rlgc.load_detector(toys.FunctionModule(predict))
    rlgc.dry_run(detector, toys.make_forgeries(2, height=256, width=256), attacks="noise")
    assert detector.get_batch_size(256, 256) == expected


@dataclass(frozen=True)
class BatchedTint(PerturbationAttack):
    """Adds `tint` to the last image of each batch, without clipping it."""

    tint: int = 4
    requests_gradients: bool = False
    modifies_originals: bool = False

    def run_batch(self, batch):
        while True:
            images = batch.images if self.modifies_originals else batch.images.clone()
            images[-1, 2] += self.tint
            loss = (lambda batch, logits: logits.maps) if self.requests_gradients else None
            batch = (yield BatchQuery(images, loss)).batch


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tint": 5}, "epsilon 4"),
        ({"modifies_originals": True}, "epsilon 4"),
        ({"requests_gradients": True}, "gradients"),
    ],
)
def test_invalid_batched_query_raises(options, message):
    with pytest.raises(InvalidQueryError, match=message):
        rlgc.audit(toys.build_robust_module(), toys.make_forgeries(3), attacks=BatchedTint("tint", **options))


def test_budget_is_counted_for_each_image_in_batch():
    run = rlgc.audit(toys.flatness(), toys.make_forgeries(5), attacks=BatchedTint("tint"), queries=4)
    assert [(row.outcome, row.queries) for row in run.results] == [
        *[("survived", 4)] * 2,
        *[("hidden", queries) for queries in (4, 3, 2)],
    ]


def test_borderline_prediction_is_rescored_alone():
    """After the tint, the forgery lies just below the threshold in a batch, and just above it alone."""
    module = toys.build_robust_module()

    def predict(images):
        maps, is_tinted = module(images), (images[:, 2:] != images[:, 1:2]).flatten(1).any(1).view(-1, 1, 1, 1)
        return torch.where(is_tinted, maps.clamp_max(0.5 + (1e-6 if len(images) == 1 else -1e-6)), maps)

    def add_tint(target):
        yield target.changed_by(np.array([0, 0, 1]))

    run = rlgc.audit(toys.FunctionModule(predict), toys.make_forgeries(6), attacks=Entry(add_tint))
    assert {row.outcome for row in run.results} == {"survived"}


@pytest.mark.parametrize("attacks", ["noise", ["jpeg-100", "jpeg-99", "jpeg-98"]])
@pytest.mark.parametrize("fallback_scale", [0, 0.01])
def test_swallowed_error_in_batched_module_raises(attacks, fallback_scale):
    module, rng, data = toys.build_robust_module(), random.Random(0), toys.make_forgeries(20)
    clean_images = {image.tobytes() for image, _ in data}

    def predict(images):
        pixels = (255 * images.detach()).round().byte().permute(0, 2, 3, 1).contiguous().numpy()
        is_checked = module.images_seen < 60
        scales = [
            1 if is_checked or image.tobytes() in clean_images or rng.random() > 0.2 else fallback_scale
            for image in pixels
        ]
        return module(images) * torch.tensor(scales).view(-1, 1, 1, 1)

    with pytest.raises(rlgc.DetectorError, match=r"after (noise|jpeg)"):
        rlgc.audit(toys.FunctionModule(predict), data, attacks=attacks, batch_size=8)


@pytest.mark.parametrize("seed", range(6))
def test_blank_predictions_of_random_detector_cause_no_success(seed):
    module, generator = toys.build_robust_module(), torch.Generator().manual_seed(seed)

    def predict(images):
        return module(images) * (torch.rand(len(images), 1, 1, 1, generator=generator) > 0.08)

    detector = rlgc.load_detector(toys.FunctionModule(predict), random=True)
    run = rlgc.audit(
        detector,
        toys.make_forgeries(40),
        attacks=["noise", "jpeg-95", "ifgsm-mask"],
        steps=3,
        epsilon=1,
        monitors=False,
    )
    assert Counter(row.outcome for row in run.results) == {"survived": 120}
    assert {(row.queries, row.gradients) for row in run.results} == {(9, 0), (1, 0), (0, 12)}


def test_at_most_one_batch_of_images_is_unlogged():
    module, data, started, unlogged_counts = toys.build_robust_module(), toys.make_forgeries(30), set(), []

    def add_tint(target):
        started.add(target.image.tobytes())
        for _ in range(int(target.rng.integers(1, 8))):
            logged_rows, _ = ResultLog(Path("run/state")).read_results()
            unlogged_counts.append(len(started) - len(logged_rows))
            yield target.changed_by(np.array([0, 0, 1]))

    rlgc.audit(module, data, "run", attacks=[Entry(add_tint), "jpeg-90"], batch_size=8)
    assert max(unlogged_counts) == 8


def test_progress_advances_with_every_gradient_step():
    updates = []
    rlgc.audit(
        toys.build_robust_module(),
        toys.make_forgeries(3),
        attacks="ifgsm",
        steps=20,
        progress=lambda stage, done, total: updates.append((done, total)) if stage == "Attacking" else None,
    )
    assert updates == sorted(updates)
    assert len(set(updates)) >= 20
    assert updates[-1] == (60, 60)


def test_monitors_can_be_switched_off(cli, data):
    command = "audit", "--detector", toys.get_spec("flatness"), "--data", data, "--attack", "noise", "--out"
    assert cli(*command, "on").code == cli(*command, "off", "--no-monitors").code == 0
    on, off = rlgc.load_run("on"), rlgc.load_run("off")
    assert {row.monitor_flags_at for row in on.results} == {2}
    assert ({row.monitor_flags_at for row in off.results}, off.record.attacks["noise"].monitors) == ({None}, None)
    assert summarize_rows(on) == summarize_rows(off)


def test_gallery_shows_strongest_attack():
    def add_tint(target):
        yield target.changed_by(np.array([0, 0, 4]))

    run = rlgc.audit(toys.flatness(), toys.make_forgeries(2), "run", attacks=[Entry(add_tint), "noise"], epsilon=4)
    for entry in run.record.gallery:
        perturbation_panel = np.array(Image.open(Path("run", entry.picture)))[:, -192:]
        assert entry.attack == "add_tint"
        assert np.unique(perturbation_panel.reshape(-1, 3), axis=0).tolist() == [[128, 128, 252]]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_module_that_reuses_its_output_tensor_gives_same_results(batch_size):
    module, buffers = toys.flatness(), {}

    def predict(images):
        maps = module(images)
        return buffers.setdefault(maps.shape, torch.empty_like(maps)).detach().copy_(maps)

    options = {"attacks": ["blur-3", "jpeg-50", "noise", "pgd"], "steps": 4, "batch_size": batch_size}
    reusing, plain = (
        rlgc.audit(model, toys.make_forgeries(6), **options) for model in (toys.FunctionModule(predict), module)
    )
    assert reusing.results == plain.results
    assert reusing.record.settings.batch_size == batch_size
