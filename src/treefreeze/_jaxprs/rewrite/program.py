"""Run a whole program on the composite leaves of a model."""

from collections.abc import Sequence
from typing import Any

from treefreeze._elements.composite import Adapted, Patched
from treefreeze._jaxprs.rewrite import (  # noqa: F401 - each registers its rules
    axes,
    control,
    custom,
    elementwise,
    lookups,
    low_rank,
    pieces,
    products,
    scan,
)
from treefreeze._jaxprs.rewrite.rewriter import Rewriter
from treefreeze._jaxprs.rewrite.values import as_value
from treefreeze._jaxprs.walk import ClosedJaxpr


def run_rewritten(
    closed: ClosedJaxpr,
    inputs: Sequence[Any],
    composites: Sequence[tuple[str, Patched | Adapted]],
    trained: Sequence[Any],
) -> tuple[list[Any], dict[str, str]]:
    """Run a program on `inputs`, and then `composites`, without building those.

    Args:
        closed: The program.
        inputs: Plain arrays.
        composites: Each with its leaf's name.
        trained: The arrays that depend on trained values, whether or not they are inputs.

    Returns:
        The results; and by name, why each leaf that had to be built was.
    """
    rewriter = Rewriter()
    rewriter.note_moving(trained)
    leaves = {as_value(leaf, name): leaf for name, leaf in composites}
    results = rewriter.run(closed, [*inputs, *leaves])
    # If nothing reads a result, then nothing is built for it once the program is compiled.
    own = {id(value): leaf for value, leaf in leaves.items()}
    arrays = [own[id(x)].dense() if id(x) in own else rewriter.array(x) for x in results]
    return arrays, rewriter.fallbacks
