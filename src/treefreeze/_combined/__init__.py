"""`combined`: running a function on arrays that are a frozen base and a small trained part.

`rewriter` goes forward through the function's jaxpr with `composites` in place of those arrays. It
holds a table of rules, which the modules imported here fill. JAX then differentiates what comes
out, in which the base has no tangent. An operation without a rule gets the full array, so a
missing rule costs only time. If leaves are quantised, the program that comes out is rewritten once
more, with a `QuantizedArray` in the place of each.
"""

from treefreeze._combined import (  # noqa: F401 (they register)
    control,
    custom,
    elementwise,
    joins,
    lookups,
    products,
    quantized,
    shapes,
)
