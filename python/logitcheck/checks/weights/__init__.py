"""Whether two sides hold the same weights."""
