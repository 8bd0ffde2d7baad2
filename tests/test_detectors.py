"""Loading detectors, applying their input/output config and taking their gradients."""

import copy
import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Flatness, FunctionModule

import rlgc
from rlgc.detectors.gradients import compute_gradient
from rlgc.detectors.io_config import IOConfig
from rlgc.detectors.outputs import read_predictions
from rlgc.metrics import ConfusionCounts
from rlgc.storage.weights import BUNDLED

IMAGE, MASK = toys.make_forgery(0, 64, 80)
IMAGE[..., 2] += np.arange(80, dtype=np.uint8) % 2
PLAIN = Flatness()
MEAN, STD = torch.tensor([0.4, 0.5, 0.6])[:, None, None], torch.tensor([0.2, 0.3, 0.4])[:, None, None]
IO_CONFIGS = {
    "bgr": (lambda x: PLAIN((x.flip(1) + 1) / 2), {"channels": "bgr", "range": (-1, 1)}),
    "normalized": (lambda x: PLAIN(x * STD + MEAN), {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}),
    "keras": (lambda x: PLAIN(x.permute(0, 3, 1, 2) / 255).permute(0, 2, 3, 1), {"layout": "nhwc", "range": (0, 255)}),
    "tuple": (lambda x: (None, PLAIN.logits(x)), {"output": 1, "activation": "sigmoid"}),
    "softmax": (lambda x: [torch.cat([0 * x[:, :1], PLAIN.logits(x)], 1)], {"output": 0, "activation": "softmax"}),
    "channel": (lambda x: torch.cat([x, PLAIN(x)], 1), {"output_channel": 3}),
    "inverted": (lambda x: 255 * (1 - PLAIN(x)), {"output_range": (0, 255), "invert": True}),
    "threshold": (lambda x: (PLAIN.logits(x) + np.log(4)).sigmoid(), {"threshold": 0.8}),
    "arguments": (
        lambda *, image, mask, label: {"loss": 0, "pred_mask": PLAIN(image) + mask + label.sum()},
        {"image_argument": "image", "mask_arguments": ["mask"], "label_arguments": ["label"], "output": "pred_mask"},
    ),
    "squeezed": (lambda x: PLAIN(x).squeeze(), {}),
    "squeezed classes": (
        lambda x: torch.cat([0 * x[:, :1], PLAIN.logits(x)], 1).squeeze(),
        {"activation": "softmax"},
    ),
    "pad": (lambda x: F.pad(PLAIN(x.view(-1, 3, 96, 96)[..., :64, :80]), (0, 16, 0, 32)), {"pad": 96}),
}


def compute_input_gradient(detector):
    return compute_gradient(detector, IMAGE, lambda logits, _: logits[torch.tensor(MASK)].sum()).gradient.numpy()


@pytest.mark.parametrize("name", IO_CONFIGS)
def test_io_config_reproduces_plain_prediction_and_gradient(name):
    function, io_config = IO_CONFIGS[name]
    adapted, plain = rlgc.load_detector(FunctionModule(function), **io_config), rlgc.load_detector(PLAIN)
    assert np.allclose(adapted(IMAGE), toys.to_function(PLAIN)(IMAGE), atol=1e-3)
    same_sign = np.sign(compute_input_gradient(adapted)) == np.sign(compute_input_gradient(plain))
    assert same_sign[MASK][:, 1:].mean() > 0.9


def test_resize_maps_prediction_back_to_image_size():
    module = FunctionModule(lambda x: F.avg_pool2d(x.view(1, 3, 32, 32)[:, :1], 2))
    ramp = np.broadcast_to(np.arange(160, dtype=np.uint8)[None, :, None], (64, 160, 3))
    prediction = rlgc.load_detector(module, resize=32, resize_output=True)(ramp)
    assert np.allclose(prediction[:, 8:-8], ramp[:, 8:-8, 0] / 255, atol=1e-3)


def test_tiled_prediction_matches_whole_image():
    image = np.random.default_rng(0).integers(120, 128, (300, 530, 3), np.uint8)
    sizes = []
    reference = rlgc.load_detector("reference")
    tiled = rlgc.load_detector(FunctionModule(lambda x: sizes.append(x.shape[2:]) or reference.network(x)), tile=256)
    assert np.allclose(tiled(image), reference(image), atol=1e-4)
    assert max(map(max, sizes)) == 256


def test_function_receives_exact_pixels():
    image, inputs = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8), []
    rlgc.load_detector(lambda x: inputs.append(x) or x[..., 0] > 9, channels="bgr")(image)
    rlgc.load_detector(lambda path: inputs.append(np.array(Image.open(path))) or image[..., :1] / 255, file="png")(
        image
    )
    assert inputs[0].dtype == np.uint8
    assert np.array_equal(inputs[0], image[..., ::-1])
    assert np.array_equal(inputs[1], image)


def test_jpeg_function_receives_source_file_and_corrupted_file():
    image, mask = toys.make_forgery(0)
    source_jpeg = toys.save_image(Path("set/a.jpg"), image, quality=93).read_bytes()
    toys.save_image(Path("set/a_mask.png"), mask)
    contents = []

    def detect_from_dct(path):
        contents.append(Path(path).read_bytes())
        return mask * float(contents[-1] == source_jpeg)

    run = rlgc.audit(rlgc.load_detector(detect_from_dct, file="jpeg"), "set", attacks="jpeg-75")
    expected = io.BytesIO()
    Image.open("set/a.jpg").convert("RGB").save(expected, "JPEG", quality=75)
    assert run.record.clean.found == 1
    assert expected.getvalue() in contents
    assert "Merely saving a.jpg" in repr(run)


def test_keywords_override_loaded_detector():
    for model in (toys.flatness(), toys.build_function()):
        loaded = rlgc.load_detector(model, invert=True)
        expected = rlgc.load_detector(model, invert=True, threshold=0.9)(IMAGE)
        assert np.array_equal(rlgc.load_detector(loaded, threshold=0.9)(IMAGE), expected)
        assert not np.allclose(loaded(IMAGE), expected, atol=0.01)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_toml_saved_on_windows_gives_same_config(encoding):
    Path("detector.toml").write_bytes('detector = "reference"\r\nchannels = "bgr"\r\n'.encode(encoding))
    assert rlgc.load_detector("detector.toml").io_config == IOConfig(channels="bgr")


def test_reading_predictions_synchronizes_once():
    synchronizations = []

    class SynchronizationCounter(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__"):
                synchronizations.append(func.__name__)
            return func(*args, **kwargs or {})

    output = torch.full((5, 1, 8, 8), 0.25), torch.full((5,), 0.75)
    with SynchronizationCounter():
        maps, scores = read_predictions(output, IOConfig(output=0, score_output=1), 5)
    assert synchronizations == ["tolist"]
    assert (maps.unique().item(), scores.unique().item()) == (0.25, 0.75)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("index", [0, 1])
def test_non_finite_logits_raise(value, index):
    output = torch.zeros(2, 1, 8, 8), torch.zeros(2)
    output[index].view(-1)[1] = value
    with pytest.raises(rlgc.DetectorError, match="NaN or infinity"):
        read_predictions(output, IOConfig(output=0, activation="sigmoid", score_output=1), 2)


def stack_two_classes(logits):
    return torch.cat([torch.zeros_like(logits), logits], 1)


def apply_sigmoid_in_place(logits):
    logits.sigmoid_()
    return logits


ACTIVATIONS = {
    "sigmoid": torch.sigmoid,
    "sigmoid keyword": lambda x: torch.sigmoid(input=x),
    "sigmoid_": apply_sigmoid_in_place,
    "torch.sigmoid_": torch.sigmoid_,
    "aten.sigmoid_": torch.ops.aten.sigmoid_.default,
    "aten.sigmoid": torch.ops.aten.sigmoid,
    "expit": torch.special.expit,
    "logsigmoid": lambda x: F.logsigmoid(x).exp(),
    "tanh": lambda x: (torch.tanh(x / 2) + 1) / 2,
    "softmax": lambda x: nn.Softmax2d()(stack_two_classes(x))[:, 1:],
    "_softmax": lambda x: torch._softmax(stack_two_classes(x), 1, False)[:, 1:],
    "aten._softmax": lambda x: torch.ops.aten._softmax.default(stack_two_classes(x), 1, False)[:, 1:],
    "special.softmax": lambda x: torch.special.softmax(stack_two_classes(x), dim=1)[:, 1:],
    "log_softmax": lambda x: F.log_softmax(stack_two_classes(x), 1).exp()[:, 1:],
    "masked class": lambda x: torch.cat([stack_two_classes(x), x.detach() - torch.inf], 1).softmax(1)[:, 1:2],
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_saturated_activation_keeps_gradient_of_logits(name):
    module = FunctionModule(lambda x: ACTIVATIONS[name](x[:, :1] + 200))
    gradient = compute_input_gradient(rlgc.load_detector(module))
    # Each logit is a pixel's red value, in [0, 1], plus a constant.
    assert 255 * gradient[MASK][:, 0] == pytest.approx(1, abs=0.55)


def test_guard_supports_non_reentrant_checkpointing():
    module = FunctionModule(lambda x: checkpoint(PLAIN, x, use_reentrant=False))
    expected = compute_input_gradient(rlgc.load_detector(PLAIN))
    assert np.allclose(compute_input_gradient(rlgc.load_detector(module)), expected, atol=1e-2)


def test_pooled_score_gradient_is_independent_of_other_images():
    detector = toys.build_scored_detector()
    batch = torch.tensor(np.stack([image for image, _ in toys.make_forgeries(3)])).permute(0, 3, 1, 2) / 255

    def compute_score_gradient(images):
        images = images.clone().requires_grad_()
        return torch.autograd.grad(detector.adapter(images).scores.sum(), images)[0]

    alone = compute_score_gradient(batch[1:2])[0]
    assert alone.any(0).sum() > 26 * 26
    assert torch.allclose(compute_score_gradient(batch)[1], alone, atol=1e-4)


def test_module_in_training_keeps_statistics_and_modes():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.BatchNorm2d(3).eval(), toys.flatness())
    detector, initial_state = rlgc.load_detector(model), copy.deepcopy(model.state_dict())
    assert rlgc.audit(detector, toys.make_forgeries(4), attacks=["noise", "pgd"]).record.clean.found == 4
    assert [module.training for module in (model, *model)] == [True, True, True, False, True]
    assert all(torch.equal(value, initial_state[key]) for key, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())


class ScaledInput(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.model, self.scale = Flatness(), scale

    def forward(self, images):
        return self.model(images.float() * self.scale)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 1), (torch.uint8, 1 / 255)])
def test_onnx_input_dtype_is_respected(dtype, scale):
    image, _ = toys.make_forgery(0)
    torch.onnx.export(ScaledInput(scale).eval(), (torch.zeros(1, 3, 64, 64, dtype=dtype),), "model.onnx", verbose=False)
    assert np.abs(rlgc.load_detector("model.onnx")(image) - toys.build_function()(image)).max() < 0.03


class PickledCall:
    def __reduce__(self):
        return Path.touch, (Path("unpickled").absolute(),)


def test_exported_program_loads_unless_it_holds_pickled_objects():
    torch.export.save(torch.export.export(Flatness(), (torch.rand(1, 3, 64, 80),)), "model.pt2")
    assert np.allclose(rlgc.load_detector("model.pt2")(IMAGE), rlgc.load_detector(PLAIN)(IMAGE), atol=1e-4)
    assert rlgc.check("model.pt2", [(IMAGE, MASK)]).capabilities.gradients == "usable"
    torch.save(PickledCall(), "object.bin")
    with zipfile.ZipFile("model.pt2") as source, zipfile.ZipFile("unsafe.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, Path("object.bin").read_bytes() if "sample_inputs" in name else source.read(name))
    with pytest.raises(rlgc.RlgcError, match="pickled"):
        rlgc.load_detector("unsafe.pt2")
    assert not Path("unpickled").exists()


def test_invalid_files_and_specs_raise_with_cause():
    Path("truncated.safetensors").write_bytes((BUNDLED / "reference.safetensors").read_bytes()[:50_000])
    save_file({"weight": torch.zeros(1)}, "foreign.safetensors")
    Path("unsafe.pth").write_bytes(pickle.dumps(PickledCall(), 2))
    Path("invalid.onnx").write_text("text")
    Path("invalid.pt2").write_text("text")
    Path("typo.toml").write_text('detector = "reference"\nchanels = "bgr"')
    expected_causes = {
        "truncated.safetensors": "is truncated",
        "foreign.safetensors": "not written by rlgc",
        BUNDLED / "policy.safetensors": "a policy",
        "iidnet:unsafe.pth": "plain pickle",
        "invalid.onnx": "not an ONNX model",
        "invalid.pt2": "truncated",
        "typo.toml": "chanels",
        "model.h5": "not understood",
        "absent.py:build": "no file",
        toys.get_spec("absent"): "defines no",
        toys.get_spec("make_forgery"): "no arguments",
    }
    for spec, cause in expected_causes.items():
        with pytest.raises(rlgc.RlgcError, match=cause):
            rlgc.load_detector(spec)
    assert not Path("unpickled").exists()


def test_trained_detector_loads_as_spec(cli, train_data):
    arguments = "train-detector", "--data", train_data, "--out", "new.safetensors"
    assert cli(*arguments, "--steps", 40, "--crop", 32).code == 0
    assert ConfusionCounts.from_map(rlgc.load_detector("new.safetensors")(IMAGE), MASK).f1 > 0.7
    assert "exists already, from a training with other steps." in cli(*arguments, "--steps", 41, "--crop", 32).err


def test_reference_detector_is_small_and_accurate(shared):
    detector, bench = rlgc.load_detector("reference"), rlgc.load_data(shared / "forgeries" / "bench")
    samples = [sample for sample in bench if "patchmatch" not in sample.name]
    assert (BUNDLED / "reference.safetensors").stat().st_size < 2_000_000
    assert np.mean([ConfusionCounts.from_map(detector(sample.image), sample.mask).f1 for sample in samples]) >= 0.85


def test_toml_path_may_contain_backslashes():
    Path("configs").mkdir()
    Path("model.py").write_text("from toys import flatness")
    Path("configs/detector.toml").write_text(r"detector = '..\model.py:flatness'")
    assert rlgc.load_detector("configs/detector.toml").origin.file == Path("model.py").resolve()
    Path("configs/detector.toml").write_text(r'detector = "..\model.py:flatness"')
    with pytest.raises(rlgc.RlgcError, match="single quotes"):
        rlgc.load_detector("configs/detector.toml")
