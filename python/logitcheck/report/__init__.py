"""Blocks, and their renderers: text, JSON, plots and a page. Nothing here knows a kind of result."""
