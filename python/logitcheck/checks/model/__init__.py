"""Checking a model module by module. docs/models.md describes the method."""
