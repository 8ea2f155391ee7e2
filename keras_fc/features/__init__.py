"""Finding a value inside a model, and listening to it."""
