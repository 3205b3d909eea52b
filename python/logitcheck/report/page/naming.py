"""The name of a page, as a flag gives it."""

import argparse


def page_name(text: str) -> str:
    """A flag whose value was forgotten takes the next argument, which must not be overwritten."""
    if not text.lower().endswith((".html", ".htm")):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .html")
    return text
