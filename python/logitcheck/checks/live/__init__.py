"""Checking two live models, module by module. docs/models.md describes the method."""
