"""`check_step`: a sharded training step against the one-device step."""
