"""A library that does not import costs only the tests that use it, and they say why."""

import importlib
import sys

import lagging
import pytest


@pytest.fixture
def library(tmp_path, monkeypatch):
    def load(source):
        (tmp_path / "library.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("library")

    monkeypatch.setattr(lagging, "LIBRARIES", {"library"})
    yield load
    sys.modules.pop("library", None)


def test_a_library_that_lags_can_be_subclassed_and_skips_with_the_cause_when_it_is_used(library):
    module = library("early = print\nfrom jax import removed")

    class Model(module.layers.Module, pytree=False):
        def __init__(self):
            raise AssertionError

    for use in Model, module.early, module.layers.Linear:
        with pytest.raises(pytest.skip.Exception, match=r"library does not import.*'removed'"):
            use()


def test_a_library_that_imports_is_left_as_it_is(library):
    assert library("answer = 42").answer == 42


@pytest.mark.usefixtures("library")
def test_a_library_that_is_not_installed_is_an_error():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("library")
