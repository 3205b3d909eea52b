"""A server's generating path: against a reference, and against itself."""
