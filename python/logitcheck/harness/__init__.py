"""Running models and files through the checks: record, golden, compare and the demo."""
