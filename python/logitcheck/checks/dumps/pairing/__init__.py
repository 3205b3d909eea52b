"""Which files of one run hold the same value as which files of the other."""
