"""The prompts that `record` and the demo use when given none, and how long they need to be."""

import math
from pathlib import Path

from logitcheck.runners.models.calling import context_length
from logitcheck.traces.facts import text_config

SHORT_PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "In 1969, 12 + 30 = 42. ¿Dónde está el café? 東京は",
)

# About 500 tokens. Faults in rotary embeddings, sliding windows and caches need distance to show, so
# its late sentences depend on names and numbers from its early ones.
LONG_PROMPT = Path(__file__).with_name("long_prompt.txt").read_text("utf-8").strip()

# transformers' names for how far a local layer looks back.
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")


def attention_window(model: object) -> int | None:
    """The widest local attention window that the model's config names, if a sequence can pass it."""
    config = text_config(model)
    if getattr(config, "use_sliding_window", None) is False:
        return None
    sizes = [size for key in _WINDOW_KEYS if type(size := getattr(config, key, None)) is int]
    return max((size for size in sizes if 0 < size < (context_length(model) or math.inf)), default=None)


def unreached_window(model: object, longest: int) -> list[str]:
    """A sentence, if sequences of up to `longest` tokens never make the model's attention slide."""
    if (window := attention_window(model)) is None or longest > window:
        return []
    return [
        f"The longest prompt has {longest:,} tokens and the model's attention window {window:,}, so a fault "
        "in the sliding window cannot show."
    ]
