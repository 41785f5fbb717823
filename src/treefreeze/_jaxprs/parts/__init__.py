"""Compute only part of a program's results, and only what that part depends on.

The demand for some rows, columns or layers of a result is pushed backward through the program, as
a query planner pushes down a filter. `plan` does that, and holds the table of rules that the other
modules fill. An operation without a rule is computed whole, so a missing rule costs only time.
"""
