"""Data sets and their encoding as arrays."""
