"""What is done to each layer of a model, and how msModelSlim is told to do it."""
