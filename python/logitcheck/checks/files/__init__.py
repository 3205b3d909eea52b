"""Comparing the logits in two files."""
