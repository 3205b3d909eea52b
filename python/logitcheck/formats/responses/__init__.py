"""The inference engines' responses: `shapes` finds the lists in one, and `table` puts them by token id."""
