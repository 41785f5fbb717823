"""`uncertainty`: the standard errors of a fit, from the curvature at its minimum."""
