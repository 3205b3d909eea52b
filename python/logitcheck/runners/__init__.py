"""The ways to run a model. Nothing above this package knows a framework."""
