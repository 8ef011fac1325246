"""Gradient transforms that compose as optax chains."""
