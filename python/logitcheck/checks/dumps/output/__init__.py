"""The text, tables and pictures of a result."""
