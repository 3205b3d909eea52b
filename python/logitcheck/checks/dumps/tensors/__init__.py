"""Judging two tensors of any kind, with or without a noise floor."""
