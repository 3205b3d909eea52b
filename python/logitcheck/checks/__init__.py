"""Verdicts: comparisons, their limits and causes, fingerprints and the training-loop monitor."""
