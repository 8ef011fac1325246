"""Data files, and their encoding as arrays."""
