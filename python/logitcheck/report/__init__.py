"""Blocks, and their renderers: text, JSON and plots. Nothing here knows a kind of result."""
