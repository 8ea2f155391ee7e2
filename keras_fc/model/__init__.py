"""The wrapper, which trains a model with parts and otherwise behaves as that model."""
