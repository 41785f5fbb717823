"""`nan_safe`: derivatives that ignore every value that does not reach the output.

1. `probe` computes, on demand and without side effects, the values that decide what is discarded.
2. `engine.pull` carries a mask of the elements that reach the output backward through the program.
3. `engine.replay` runs the program with each operand's other elements cut off from the derivative.

What each primitive does to a mask is a rule, registered by name with `@rule`. Most primitives need
only their name in the right set of `treefreeze._jaxpr.primitives`. A primitive with no rule keeps
JAX's ordinary derivative.
"""

from treefreeze._nan_safe import control, custom, linalg, rules  # noqa: F401 (they register)
