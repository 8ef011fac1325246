"""The engine: per-example gradients, kept as factors where that is cheaper."""
