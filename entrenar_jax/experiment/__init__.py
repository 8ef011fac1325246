"""A config file turned into a run."""
