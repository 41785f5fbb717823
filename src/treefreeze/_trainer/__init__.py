"""The `Trainer`: training, joined with the files and reports at the library's edge."""
