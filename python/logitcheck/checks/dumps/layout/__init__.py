"""From the pieces that ranks and steps hold to two tensors whose elements correspond."""
