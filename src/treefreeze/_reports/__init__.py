"""`summary` and `plot`: a table and a picture of what trains."""
