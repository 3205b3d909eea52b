"""One runner for each framework or engine."""
