"""Replaying a torch reference along a trace: match, measure floors, blame, and find the line."""
