"""Whether a trainer and a rollout engine agree but for rounding, and if not, which is wrong and why."""
