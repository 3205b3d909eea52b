"""Sharded training steps, correct and with planted bugs."""
