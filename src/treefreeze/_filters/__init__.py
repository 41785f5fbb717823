"""Functions of whole pytrees, in the manner of Equinox: `partition`, `filter_grad` and the like."""
