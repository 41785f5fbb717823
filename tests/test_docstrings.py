"""The examples in the docstrings run, and print what they show."""

import doctest

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treefreeze as tfz

NAMESPACE = {"eqx": eqx, "jax": jax, "jnp": jnp, "np": np, "optax": optax, "tfz": tfz}
WITH_EXAMPLES = [name for name in tfz.__all__ if ">>>" in (getattr(tfz, name).__doc__ or "")]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        getattr(tfz, name).__doc__, dict(NAMESPACE), name, None, None
    )
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(example)
    assert attempted
    assert not failed
