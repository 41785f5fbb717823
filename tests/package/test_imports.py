"""What importing the package does, and which way its own imports go."""

import ast
import functools
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src" / "treefreeze"
# A module may import from its own layer and from those before it.
LAYERS = [
    "_types",
    "_errors",
    "_compat",
    "_tree",
    "_jaxpr",
    "_regions",
    "_specs",
    "_calls",
    "_rules",
    "_split",
    "_nan_safe",
    "_combined",
    "_filters",
    "_precompute",
    "_uncertainty",
    "_diagnose",
    "_soft",
    "_soften",
    "_optim",
    "_files",
    "_peft",
    "_reports",
    "_trainer",
    "__init__",
]


@functools.cache
def imports():
    found = []
    for file in SOURCE.rglob("*.py"):
        layer = file.relative_to(SOURCE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                found += [(layer, prefix + alias.name) for alias in node.names]
    return found


def test_imports_go_one_way():
    own = [
        (layer, name.split(".")[1]) for layer, name in imports() if name.startswith("treefreeze.")
    ]
    assert own
    assert [(a, b) for a, b in own if LAYERS.index(b) > LAYERS.index(a)] == []


def test_no_modules_import_each_other_in_a_cycle():
    graph = {}
    for file in SOURCE.rglob("*.py"):
        nodes = ast.walk(ast.parse(file.read_text("utf-8")))
        graph[".".join(file.relative_to(SOURCE.parent).with_suffix("").parts)] = {
            name
            for node in nodes
            if isinstance(node, ast.ImportFrom)
            for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


@pytest.mark.parametrize(
    ("module", "allowed"),
    [
        (
            "jax.extend",
            {"_compat", "_jaxpr", "_nan_safe", "_combined", "_precompute", "_diagnose", "_soften"},
        ),
        ("equinox", {"_tree", "_filters"}),
        ("flax", set()),
    ],
)
def test_only_its_own_layers_know_of(module, allowed):
    assert {layer for layer, name in imports() if name.startswith(module)} == allowed


@pytest.mark.parametrize(
    ("names", "module"),
    [
        (r'"\w*(State|Linesearch|ApplyEvery|scale_by_)\w*"', "_optim/compat.py"),
        (r'"(num_consts|cond_nconsts|body_nconsts|NamedAxisEffect)"', "_compat.py"),
    ],
    ids=["optax", "jax"],
)
def test_one_module_matches_on_a_librarys_internal_names(names, module):
    def matches(file):
        text = file.read_text("utf-8").replace('"TrainState"', "")
        return re.search(names, text)

    assert list(filter(matches, SOURCE.rglob("*.py"))) == [SOURCE / module]


def test_importing_starts_no_backend_and_loads_nothing_optional():
    program = """
import sys, jax, treefreeze
assert not {"flax", "haiku", "matplotlib", "rich"} & sys.modules.keys()
jax.config.update("jax_num_cpu_devices", 3)  # too late once a backend has started
assert len(jax.devices("cpu")) == 3
treefreeze.filter_jit(treefreeze.filter_grad(lambda p: p["w"] ** 2))({"w": 1.0})
assert "flax" not in sys.modules
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True, timeout=600)
