import ast
import inspect
import subprocess
import sys

from conftest import ROOT

import rlgc

LAYERS = [
    "cli",
    "api",
    "report",
    "evaluation",
    "training",
    "monitors",
    "attacks",
    "surrogate",
    "learning",
    "detectors",
    "optimization",
    "storage",
    "data",
]


def get_layer_index(name):
    """Single modules, such as metrics, lie below all layers."""
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def test_imports_point_one_way():
    package, import_count = ROOT / "src" / "rlgc", 0
    assert {path.parent.name for path in package.glob("*/__init__.py")} == set(LAYERS)
    for path in [*package.glob("*/**/*.py"), *package.glob("[a-z]*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            if isinstance(node, ast.ImportFrom):
                assert not node.level, path
                names = [f"{node.module}.{name}" for name in names]
            for name in (name for name in names if name.startswith("rlgc.")):
                import_count += 1
                assert get_layer_index(name.split(".")[1]) >= get_layer_index(path.relative_to(package).parts[0]), (
                    path,
                    name,
                )
    assert import_count > 100


def test_help_and_the_monitor_do_not_import_pytorch():
    script = "import sys, rlgc, rlgc.cli; rlgc.QueryMonitor(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_report_needs_neither_pytorch_nor_the_attacks():
    script = (
        f"import sys, rlgc; rlgc.write_report({str(ROOT / 'tests/stored/1/run')!r}, out='page.html'); "
        "sys.exit(bool({'torch', 'rlgc.attacks'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_every_parameter_of_a_public_function_is_documented():
    functions = [value for name in rlgc.__all__ if inspect.isfunction(value := getattr(rlgc, name))]
    assert len(functions) > 10
    for function in functions:
        for parameter in inspect.signature(function).parameters:
            assert f" {parameter}: " in function.__doc__, (function.__name__, parameter)
