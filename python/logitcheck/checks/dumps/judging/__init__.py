"""The verdict on one bundle."""
