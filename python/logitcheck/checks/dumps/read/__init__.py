"""From a directory to values, and what their names and dims say."""
