"""Faults between a trainer and its rollout engine, and setups that are harmless."""
