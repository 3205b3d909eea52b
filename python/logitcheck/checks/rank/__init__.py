"""Several candidates against one reference on a text: which is nearest, and how sure that is."""
