"""Side-by-side timing, shared by the benchmarks."""

import argparse
import os
import platform
import resource
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

_RNG = np.random.default_rng(0)


def side_by_side(rounds=15, seconds=0.05, **contenders):
    """Return the median seconds per call of each contender, a function of no arguments.

    The contenders take turns, about `seconds` at a time, so that a noisy moment hits them alike.
    Each turn ends by waiting for the device.
    """

    def turn(fun, calls):
        start = time.perf_counter()
        for _ in range(calls):
            result = fun()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, fun in contenders.items():
        turn(fun, 3)  # compiles
        calls[name] = max(1, round(seconds / turn(fun, 3)))
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, fun in contenders.items():
            times[name].append(turn(fun, calls[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def normal(*shape, scale=1.0):
    """The next draw from one seeded stream."""
    return jnp.asarray(_RNG.normal(0, scale, shape), jnp.float32)


def warm_up():
    """Start the compiler, so that the first compilation to be timed does not pay for that."""
    jax.jit(jax.grad(jnp.sin))(1.0)


def duration(seconds):
    """Format a time in a unit that suits it."""
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e6:.0f} us"


def resident_megabytes():
    if not os.path.exists("/proc/self/statm"):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # macOS: the peak, in bytes
    with open("/proc/self/statm") as stats:
        return int(stats.read().split()[1]) * resource.getpagesize() / 1e6


def verdict(met):
    return "met" if met else "MISSED"


def print_machine():
    print(
        f"jax {jax.__version__}, Python {platform.python_version()}, {platform.machine()}, "
        f"{os.cpu_count()} cores, {jax.devices()[0].device_kind}\n"
    )


def run_rows(doc, rows, compare, rounds):
    """Call `compare(name, rows[name](), rounds)` for the rows that the command line asks for."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""], help="run the rows with these words")
    parser.add_argument("--rounds", type=int, default=rounds)
    options = parser.parse_args()
    print_machine()
    for name, work in rows.items():
        if any(word in name for word in options.words):
            compare(name, work(), options.rounds)
