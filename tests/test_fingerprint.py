"""A changed detector must not reuse another's results, and an unchanged one must."""

import importlib
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toys

import rlgc
from rlgc.detectors.fingerprint import hash_detector, object_graph

DATA = toys.make_forgeries(4)
PROJECT = {
    "user_model.py": """
import importlib
import toys
from user_package import layers

def build():
    from user_package.settings import MAX_VALUE
    importlib.import_module("user_plugin")
    return toys.FunctionModule(lambda x: toys.Flatness()(layers.clip(x).clamp(0, MAX_VALUE)))
""",
    "user_plugin.py": "VALUE = 0.91\n",
    "user_package/__init__.py": "",
    "user_package/settings.py": "MAX_VALUE = 0.92\n",
    "user_package/layers.py": "from .constants import MIN_VALUE\nclip = lambda x: x.clamp(MIN_VALUE, 0.93)\n",
    "user_package/constants.py": "MIN_VALUE = 0.094\n",
    "user_unrelated.py": "VALUE = 0.95\n",
}
SCRIPT = """
import toys
MAX_VALUE, OPTIONS, calls, label = 0.91, {"min": 0.092}, [], "first"

class Net(toys.Flatness):
    def __init__(self, cap):
        super().__init__()
        self.cap = cap

    def forward(self, x):
        return super().forward(x.clamp(OPTIONS["min"], MAX_VALUE).clamp(0, self.cap).clamp(0, 0.93))

def detect(image):
    calls.append(1)
    return toys.to_function(net)(image)

net = Net(0.94)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, source in PROJECT.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    unload_project()


def unload_project():
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]


def replace_text(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def hash_project(as_object=False):
    unload_project()
    spec = importlib.import_module("user_model").build() if as_object else "user_model.py:build"
    return hash_detector(rlgc.load_detector(spec))


def assert_results_are_not_reused(detector, build_changed_detector, **io_config):
    for expected_reused in (0, 4):
        run = rlgc.audit(rlgc.load_detector(detector, **io_config), DATA, "run", attacks="noise")
        assert run.record.reused == expected_reused
    with pytest.raises(rlgc.RlgcError, match="differs in: detector"):
        rlgc.audit(rlgc.load_detector(build_changed_detector(), **io_config), DATA, "run", attacks="noise")


@pytest.mark.parametrize("as_object", [False, True])
@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("user_model.py", "clamp(0,", "clamp(0.01,"),
        ("user_plugin.py", "0.91", "0.99"),
        ("user_package/settings.py", "0.92", "0.99"),
        ("user_package/layers.py", "0.93", "0.99"),
        ("user_package/constants.py", "0.094", "0.099"),
    ],
)
def test_edit_of_imported_module_changes_digest(as_object, path, old, new):
    digest = hash_project(as_object)
    replace_text(path, old, new)
    assert hash_project(as_object) != digest


def test_digest_ignores_comments_line_endings_unrelated_files_and_loading_route():
    digest = hash_project()
    replace_text("user_unrelated.py", "0.95", "0.99")
    Path("user_package/layers.py").write_text("# A comment.\n\n" + PROJECT["user_package/layers.py"], newline="\r\n")
    assert hash_project() == hash_project(as_object=True) == digest


def test_digest_does_not_use_version_specific_bytecode(monkeypatch):
    Path("script.py").write_text(SCRIPT)
    detectors = "user_model.py:build", runpy.run_path("script.py", run_name="__main__")["detect"], "reference"
    digests = [hash_detector(rlgc.load_detector(detector)) for detector in detectors]
    monkeypatch.setattr(object_graph, "_describe_bytecode", lambda code: "other bytecode")
    assert digests == [hash_detector(rlgc.load_detector(detector)) for detector in detectors]


def test_module_edited_after_import_differs_from_reloaded_one():
    detector = rlgc.load_detector("user_model.py:build")
    replace_text("user_package/layers.py", "0.93", "0.99")
    assert hash_detector(detector) != hash_project()


@pytest.mark.parametrize("has_file", [True, False])
@pytest.mark.parametrize("old", ["0.91", "0.092", "0.93", "0.94", "first"])
def test_script_digest_covers_exactly_what_the_detector_reaches(has_file, old):
    def hash_script(source, query_count):
        Path("script.py").write_text(source)
        namespace = runpy.run_path("script.py", run_name="__main__") if has_file else {}
        if not has_file:
            exec(source, namespace)
        detector = rlgc.load_detector(namespace["detect"])
        for _ in range(query_count):
            detector(DATA[0][0])
        return hash_detector(detector)

    is_unchanged = hash_script(SCRIPT, 1) == hash_script(SCRIPT.replace(old, f"{old}5"), 2)
    assert is_unchanged == (old == "first")


def test_weights_in_closure_change_digest():
    digests = {hash_detector(rlgc.load_detector(toys.to_function(toys.Flatness(tint)))) for tint in (1.0, 1.0, 2.0)}
    assert len(digests) == 2


@pytest.mark.parametrize("arguments", ["user_model.py", "-m user_model"])
def test_edit_of_module_imported_by_worker_changes_digest(arguments):
    detector = rlgc.load_detector(f"command:{shlex.quote(sys.executable)} {arguments}")
    digest = hash_detector(detector)
    replace_text("user_package/constants.py", "0.094", "0.099")
    assert hash_detector(detector) != digest


def test_audit_rejects_edit_that_the_samples_do_not_reveal():
    def edit_project():
        replace_text("user_package/layers.py", "0.93", "0.99")
        unload_project()
        return "user_model.py:build"

    assert_results_are_not_reused("user_model.py:build", edit_project)


@pytest.mark.parametrize("random", [False, True])
def test_output_fingerprint_reveals_defense_in_data_file(random):
    def detect(image):
        strength = float(Path("strength.txt").read_text())
        desaturated = image - strength * (image - image.mean(2, keepdims=True))
        return toys.build_function()(desaturated.astype(np.uint8)) * np.random.uniform(1 - 0.02 * random, 1)

    def enable_defense():
        Path("strength.txt").write_text("1")
        return detect

    Path("strength.txt").write_text("0")
    assert_results_are_not_reused(detect, enable_defense, random=random)


def test_run_resumes_with_another_batch_size():
    module = toys.FunctionModule(lambda x: toys.Flatness()(x) * (0.995 if len(x) > 1 else 1))
    runs = [rlgc.audit(module, DATA, "run", attacks="blur-3", batch_size=size) for size in (4, 1)]
    assert [run.record.reused for run in runs] == [0, 4]


class BiasedFlatness(toys.Flatness):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.full((64, 64), 0.1))

    def forward(self, images):
        return (self.logits(images) + self.bias).sigmoid()


@pytest.mark.filterwarnings("ignore")
def test_audit_rejects_new_external_onnx_weights():
    torch.onnx.export(BiasedFlatness().eval(), (torch.zeros(1, 3, 64, 64),), "model.onnx", external_data=True)

    def edit_weights():
        weights = Path("model.onnx.data")
        weights.write_bytes(weights.read_bytes().replace(np.float32(0.1).tobytes(), np.float32(0.1001).tobytes()))
        return "model.onnx"

    assert_results_are_not_reused("model.onnx", edit_weights)


def test_train_policy_does_not_reuse_policy_of_another_function(caplog):
    def train_against(tint):
        detector = toys.to_function(toys.Flatness(tint))
        return rlgc.train_policy(detector, toys.make_forgeries(6), "policy.safetensors", train_queries=30)

    train_against(3.0)
    train_against(3.0)
    assert "Reusing policy.safetensors" in caplog.text
    with pytest.raises(rlgc.RlgcError, match="exists already"):
        train_against(-3.0)


CONFIGURED_MODEL = """
import argparse, dataclasses, heapq, json, pathlib, tempfile, types, uuid
import toys

def read_size():
    return json.loads(pathlib.Path("size.json").read_text())

@dataclasses.dataclass(slots=True)
class Config:
    size: int

def record(log, value):
    log.append(value)

CONFIG, HISTORY = {value}, []

class Net(toys.Flatness):
    def __init__(self):
        super().__init__()
        self.config, self.cache, self.log, self.heap, self.seen = {value}, dict(), [], [], set()
        self.stats, self.history = types.SimpleNamespace(calls=0, sizes=[]), HISTORY
        self.directory, self.label = tempfile.mkdtemp(dir="."), uuid.uuid4().hex
        self.directory = str(pathlib.Path(self.directory).resolve())

    def detect(self, x, min_size, memo=dict()):
        self.stats.calls += 1
        self.stats.sizes.append(self.directory)
        self.history.append(len(HISTORY))
        cache = self.cache
        cache[len(cache)] = memo[len(memo)] = x
        record(self.log, 1)
        heapq.heappush(self.heap, 1)
        self.seen.add(len(self.seen))
        return self.logits(x).sigmoid() * (x.shape[-1] >= min_size)

{factory}
"""
FACTORIES = {
    "attribute": """
    def forward(self, x):
        self.cache[len(self.cache)] = x = self.detect(x, {read})
        return x
build = Net""",
    "closure": """
def build():
    config, net, calls = {value}, Net(), []
    del net.config
    return toys.FunctionModule(lambda x: calls.append(1) or net.detect(x, {read}))""",
    "global": """
def build():
    net = Net()
    del net.config
    return toys.FunctionModule(lambda x: net.detect(x, {read}))""",
}


@pytest.mark.parametrize(
    ("scope", "variable"), [("attribute", "self.config"), ("closure", "config"), ("global", "CONFIG")]
)
@pytest.mark.parametrize(
    ("value", "read"),
    [
        ("read_size()", "{}"),
        ("str(read_size())", "int({})"),
        ("dict(input=[dict(size=read_size())])", "{}['input'][0]['size']"),
        ("{read_size()}", "min({})"),
        ("argparse.Namespace(size=read_size(), out=uuid.uuid4().hex)", "{}.size"),
        ("[Config(read_size())]", "{}[0].size"),
    ],
)
def test_digest_covers_loaded_config_but_not_state(scope, variable, value, read):
    factory = FACTORIES[scope].format(value=value, read=read.format(variable))
    Path("configured.py").write_text(CONFIGURED_MODEL.format(value=value, factory=factory))

    def hash_with_size(size, query_count):
        Path("size.json").write_text(str(size))
        detector = rlgc.load_detector("configured.py:build")
        for _ in range(query_count):
            detector(DATA[0][0])
        return hash_detector(detector)

    assert hash_with_size(16, 0) == hash_with_size(16, 2) != hash_with_size(60, 0)


def test_digest_of_cyclic_and_exponentially_large_config_terminates():
    def hash_config(threshold):
        nested = []
        nested += [nested] * 100
        config = {"threshold": threshold, "nested": nested}
        return hash_detector(rlgc.load_detector(lambda image: image[..., 0] > config["threshold"]))

    assert hash_config(1) == hash_config(1) != hash_config(2)


@pytest.mark.parametrize("as_keyword", [False, True])
def test_digest_ignores_log_that_a_submodule_modifies(as_keyword):
    class Layer(torch.nn.Module):
        def forward(self, images, entries):
            entries.append(len(images))
            return images[:, :1]

    layer, log = Layer(), []
    function = (lambda x: layer(x, entries=log)) if as_keyword else (lambda x: layer(x, log))
    detector = rlgc.load_detector(toys.FunctionModule(function))
    digest = hash_detector(detector)
    detector(DATA[0][0])
    assert (log, hash_detector(detector)) == ([1], digest)
