"""Covey measured against other federated-learning frameworks."""
