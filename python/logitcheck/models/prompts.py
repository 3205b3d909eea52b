"""The prompts that `record` and the demo use when given none."""

from pathlib import Path

SHORT_PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "In 1969, 12 + 30 = 42. ¿Dónde está el café? 東京は",
)

# About 500 tokens. Faults in rotary embeddings, sliding windows and caches need distance to show, so
# its late sentences depend on names and numbers from its early ones.
LONG_PROMPT = Path(__file__).with_name("long_prompt.txt").read_text("utf-8").strip()
