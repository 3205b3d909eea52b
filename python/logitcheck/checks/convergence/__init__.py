"""A convergence test in one call: train both models alike, and compare what they have become."""
