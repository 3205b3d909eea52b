"""Recording the reference at the boundaries of its modules, and leading other runs along that record."""
