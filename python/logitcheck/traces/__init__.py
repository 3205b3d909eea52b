"""Watching a torch model without changing it, and the trace that results.

This package also runs in other environments, so it needs torch alone: no NumPy, and none of our compiled
code.
"""
