"""What holds for the comparison as a whole, once every bundle has its verdict."""
