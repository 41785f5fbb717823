"""Run a program on arrays that are a frozen base and a small trained part, without building them.

`rewriter` goes forward through the program, and holds the table of rules that the other modules
fill. JAX then differentiates what comes out, in which the base has no tangent. An operation without
a rule gets the full array, so a missing rule costs only time.
"""
