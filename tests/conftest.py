"""Settings for every test.

Most of the suite's time is XLA compiling tiny programs, so by default XLA optimises as little as
it can, and what it compiles is kept in `.pytest_cache` for the next run. JAX keys each entry by
version and flags. `pytest --cache-clear` empties the cache.

A test of bits, FLOPs or memory must see the code that users get. It keeps XLA's defaults if

- it is marked `@pytest.mark.default_codegen`, or its file sets `pytestmark` to that,
- its file is in `DEFAULT_CODEGEN_FILES`,
- its name has the word `bit`, `bits`, `flops` or `memory`, or
- its own body calls `cost_analysis` or `memory_analysis`.

Those tests run last, because each change of flags drops what JAX has compiled.
"""

import inspect
import os
import re

import jax
import pytest
from hypothesis import HealthCheck, settings

DEFAULT_CODEGEN_FILES = ["test_savings.py", "test_sharded.py", "test_storage.py", "test_hold.py"]

# Eight CPU devices let the sharding tests run anywhere.
jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Each flag's value for quick compiling, and its default.
_FLAGS = {
    "xla_backend_optimization_level": ("0", "3"),
    "xla_llvm_disable_expensive_passes": ("true", "false"),
}
if jax.__version_info__ < (0, 11):  # Later versions abort on this flag.
    _FLAGS["xla_cpu_use_fusion_emitters"] = ("false", "true")
_GIVEN_FLAGS = os.environ.get("XLA_FLAGS", "")


def _use_codegen(*, default):
    # Without `xla_flags_reset`, XLA reads the variable only once.
    flags = [_GIVEN_FLAGS, "--xla_flags_reset=true"]
    flags += [f"--{flag}={usual if default else quick}" for flag, (quick, usual) in _FLAGS.items()]
    wanted = " ".join(flags).strip()
    if os.environ.get("XLA_FLAGS") != wanted:
        os.environ["XLA_FLAGS"] = wanted
        jax.clear_caches()


def _needs_default_codegen(item):
    function = getattr(item, "function", None)
    return bool(
        item.get_closest_marker("default_codegen")
        or item.path.name in DEFAULT_CODEGEN_FILES
        or {"bit", "bits", "flops", "memory"} & set(item.name.partition("[")[0].split("_"))
        or (function and re.search(r"(cost|memory)_analysis", inspect.getsource(function)))
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "default_codegen: compile with XLA's default optimisations")
    # JAX compiles afresh when it meets an entry that another process is still writing.
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")
    _use_codegen(default=False)
    if hasattr(config, "cache"):
        folder = config.cache.mkdir(f"jax-{jax.__version__}")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_modifyitems(items):
    for item in filter(_needs_default_codegen, items):
        item.add_marker(pytest.mark.default_codegen)
    items.sort(key=lambda item: item.get_closest_marker("default_codegen") is not None)


def pytest_runtest_setup(item):
    _use_codegen(default=item.get_closest_marker("default_codegen") is not None)
