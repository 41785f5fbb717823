"""Settings for every test.

Most of the suite's time is XLA compiling tiny programs, so it has two tiers. `pytest --full` runs
every case, and checks the package's annotations on each call with jaxtyping and beartype. Without
it, each promise is tested once, and a sweep runs only a sample of its cases:

- `@pytest.mark.sample(3)` keeps three of a test's parameter sets, spread over them all.
- `@pytest.mark.sample("adam", "sam")` keeps the ones with these ids.
- `@pytest.mark.sample(0)` leaves out a slow test that is a harder case of another one's promise.
- Hypothesis draws a fifth of its examples; see `strategies.examples`.

Cases that you name, with `::`, `-k` or `-m`, all run.

XLA optimises as little as it can, except in a test that is marked `default_codegen`. A test of
bits, FLOPs or memory needs that mark, to see the code that users get. What XLA compiles is kept in
`.pytest_cache` for the next run, by version and flags. `pytest --cache-clear` empties that.
"""

import gc
import itertools
import os
import sys

import jax
import jaxtyping
import lagging
import pytest
from hypothesis import HealthCheck, settings

sys.meta_path.insert(0, lagging.Finder())

# Eight CPU devices let the sharding tests run anywhere.
jax.config.update("jax_num_cpu_devices", 8)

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


def _has_default_codegen(item):
    return item.get_closest_marker("default_codegen") is not None


def _sample(cases):
    """What the default tier runs of one test's cases."""
    marker = cases[0].get_closest_marker("sample")
    if marker is None:
        return cases
    if isinstance(marker.args[0], int):
        count = min(marker.args[0], len(cases))
        return [cases[(2 * i + 1) * len(cases) // (2 * count)] for i in range(count)]
    by_id = {case.callspec.id: case for case in cases}
    if unknown := set(marker.args) - by_id.keys():
        raise pytest.UsageError(f"{cases[0].originalname} has no case {sorted(unknown)} to sample.")
    return [by_id[name] for name in marker.args]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case, and check annotations")


def pytest_configure(config):
    is_full = config.getoption("full")
    if is_full:
        jaxtyping.install_import_hook("treefreeze", "beartype.beartype")
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=30 if is_full else 6,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
    _use_codegen(default=False)
    if hasattr(config, "cache"):
        folder = config.cache.mkdir(f"jax-{jax.__version__}")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_report_header(config):
    tier = "every case" if config.getoption("full") else "a sample of each sweep; --full runs all"
    return f"JAX {jax.__version__}, {tier}"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    is_filtered = config.option.keyword or config.option.markexpr != "not download"
    is_named = is_filtered or any("::" in argument for argument in config.args)
    if not (config.getoption("full") or is_named):
        tests = itertools.groupby(items, lambda item: item.nodeid.partition("[")[0])
        kept = {case for _, cases in tests for case in _sample(list(cases))}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    items.sort(key=_has_default_codegen)  # Each change of flags drops what JAX has compiled.


def pytest_collection_finish():
    gc.freeze()  # The libraries' objects are most of the heap, and each collection would walk them.


def pytest_runtest_setup(item):
    _use_codegen(default=_has_default_codegen(item))
