"""Pretrained networks, and how they are trained."""
