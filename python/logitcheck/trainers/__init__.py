"""Hooks into training frameworks. They judge nothing."""
