"""Writing dumps."""
