"""`precompute`: dividing a function into what depends on nothing that trains, and the rest."""
