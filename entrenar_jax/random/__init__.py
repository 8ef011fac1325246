"""Secure randomness: ChaCha20, keys made from it, and Gaussian noise with long tails."""
