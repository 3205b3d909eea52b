"""The tiny model and its planted bugs."""
