"""Comparing two directories of dumps. SGLang's "baseline" is our expected, and its "target" our actual."""
