"""Skip the tests that need a library which does not import beside the installed JAX.

A library often lags behind a new JAX for some weeks, and many test files use it for a case or two.
So a module of `LIBRARIES` whose import fails is left in place as a stand-in. Its attributes can be
named and subclassed, which is all that collecting a test does, and calling one skips the test.
A library that is not installed at all is still an error.
"""

import importlib.abc
import importlib.machinery

import jax
import pytest

LIBRARIES = {
    *("flax", "flax.core", "flax.linen", "flax.nnx", "flax.serialization", "haiku", "paramax"),
    *("blackjax", "diffrax", "distrax", "lineax", "optimistix", "orbax.checkpoint"),
}


class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in LIBRARIES else None
        if spec:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        try:
            super().exec_module(module)
        except Exception as error:
            reason = f"{self.name} does not import beside JAX {jax.__version__}: {error!r}"
            for name in [name for name in vars(module) if not name.startswith("__")]:
                delattr(module, name)
            stand_in = _StandIn(self.name, (_Base,), {"_reason": reason})
            module.__getattr__ = stand_in.attribute


class _StandIn(type):
    def attribute(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _StandIn(name, (_Base,), {"_reason": cls._reason})

    __getattr__ = attribute

    def __call__(cls, *args, **kwargs):
        pytest.skip(cls._reason, allow_module_level=True)


class _Base:
    def __init_subclass__(cls, **options):
        pass
