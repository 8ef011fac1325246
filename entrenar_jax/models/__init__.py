"""Built-in Flax models, and adapters for users' own."""
