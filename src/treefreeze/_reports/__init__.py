"""Tables, pictures and explanations for people. Nothing in the core imports this package."""
