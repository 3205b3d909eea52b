"""Adapters under the names that other libraries use, so that changing an import is the migration."""
