"""Every Python block in the README and the manual runs, and so does every example."""

import re
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from adapters import KEY, from_manual, lora, moved, normal

import treefreeze as tfz

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(
    r"^(?P<download><!-- needs a download -->\n)?```python\n(?P<code>.*?)^```\n"
    r"(?:\n<!-- its output -->\n```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)
NEEDS_DOWNLOAD = {"finetune_gpt2.py", "finetune_smollm2.py", "gpt2.py"}
ONLY_IMPORTED = {"smollm2.py", "text.py"}


def runs_of_pages():
    for page in PAGES:
        blocks, name = list(BLOCK.finditer(page.read_text("utf-8"))), str(page.relative_to(ROOT))
        if offline := [block for block in blocks if not block["download"]]:
            yield pytest.param(page, offline, id=name)
        if len(offline) < len(blocks):
            yield pytest.param(page, blocks, id=f"{name}-whole", marks=pytest.mark.download)


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    x64 = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", x64)


@pytest.mark.sample("README.md", "CONTRIBUTING.md", "docs/tutorial.md")
@pytest.mark.parametrize(("page", "blocks"), list(runs_of_pages()))
def test_page_runs_and_prints_what_it_shows(page, blocks, capsys):
    namespace = {"__name__": "__main__"}
    for block in blocks:
        blank_lines = "\n" * block.string.count("\n", 0, block.start("code"))
        exec(compile(blank_lines + block["code"], str(page), "exec"), namespace)
        printed = capsys.readouterr().out
        if block["output"]:
            assert printed.split() == block["output"].split()


@pytest.mark.sample("quickstart.py")
@pytest.mark.parametrize(
    "script",
    [
        pytest.param(
            path, id=path.name, marks=[pytest.mark.download] * (path.name in NEEDS_DOWNLOAD)
        )
        for path in sorted(ROOT.glob("examples/*.py"))
        if path.name not in ONLY_IMPORTED
    ],
)
def test_example_runs_and_passes_its_own_checks(script, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(script)])
    monkeypatch.syspath_prepend(script.parent)
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


def test_the_api_page_has_every_public_name():
    documented = re.findall(r"^::: treefreeze\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(documented) == sorted(tfz.__all__)


@pytest.mark.parametrize("has_rest", [False, True])
def test_the_manuals_spec_for_up_factors_takes_nothing_else(has_rest):
    matrix = jnp.ones((4, 4))
    model = {"a": {"up": {"bias": jnp.ones(4), "w": matrix}}, "b": {"up": matrix}, "up": matrix}
    params, rest = tfz.split(model, trainable=tfz.is_parameter, via=lora(["a", "b"], 1))
    rates = {from_manual("up_factors"): optax.scale(1.0), True: optax.scale(0.0)}
    optimizer = tfz.groups(rates, rest if has_rest else None)
    updates, _ = optimizer.update(jax.tree.map(jnp.ones_like, params), optimizer.init(params))
    assert tfz.select(updates, tfz.leaf(jnp.any)).paths == ("a.up.w.up", "b.up.up")


def test_the_manuals_dora_has_the_value_and_gradient_of_the_method_in_numpy():
    w, x, cotangent = normal(6, 5), normal(3, 5), normal(3, 6)
    params, rest = moved({"w": w}, "w", from_manual("dora")("w", 2, key=KEY))
    loss = tfz.combined(lambda model: jnp.sum(x @ model["w"].T * cotangent))
    value, grads = jax.jit(jax.value_and_grad(loss))(params, rest)

    a, b, magnitude = map(np.float64, jax.tree.leaves(params))
    norms = np.sqrt(np.sum((w + b @ a) ** 2, axis=1))  # constants, to the gradient
    unscaled, scaled = x @ w.T + x @ a.T @ b.T, cotangent * magnitude / norms
    expected = [b.T @ scaled.T @ x, scaled.T @ x @ a.T, np.sum(unscaled * cotangent, 0) / norms]
    np.testing.assert_allclose(value, np.sum(unscaled * scaled), rtol=1e-5)
    for ours, theirs in zip(jax.tree.leaves(grads), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
