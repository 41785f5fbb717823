"""Reading, running and differentiating jaxprs: what `combined`, `nan_safe` and `diagnose` share."""
