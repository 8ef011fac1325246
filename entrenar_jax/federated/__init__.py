"""Federated transfer learning between a guest, who has labels, and a host."""
