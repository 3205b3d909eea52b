"""Checking a model module by module. docs/method.md describes how."""
