"""What every function transform needs: wrapping a function, naming its arguments, tracing it."""
