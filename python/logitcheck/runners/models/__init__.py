"""Loading, calling and hooking a model."""
