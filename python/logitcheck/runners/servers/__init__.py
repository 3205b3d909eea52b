"""Asking a running inference server for logprobs."""
