"""What importing treefreeze adds to importing the libraries that it is used with."""

import statistics
import subprocess
import sys

from timing import duration, print_machine, verdict

PROGRAM = """
from time import perf_counter as now
start = now()
import jax, equinox, optax
middle = now()
import treefreeze
print(middle - start, now() - middle)
"""

if __name__ == "__main__":
    print_machine()
    runs = [subprocess.check_output([sys.executable, "-c", PROGRAM]).split() for _ in range(9)]
    base, ours = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print(
        f"jax, equinox and optax: {duration(base)}; treefreeze: {duration(ours)} more, "
        f"{ours / base:.1%}; target under 15%: {verdict(ours / base < 0.15)}"
    )
