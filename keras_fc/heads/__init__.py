"""Solving a classifier's head on its features."""
