"""Pairing the two models' weights, and saying how they differ."""
