"""The `Trainer`: a split model, its optimiser and a compiled step, with files and reports."""
