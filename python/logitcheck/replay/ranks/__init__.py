"""Joining the ranks of a training step, and running the one-device step along them."""
