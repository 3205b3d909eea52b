"""The choices that options have. The command line lists them without loading anything else."""

from typing import NamedTuple


class Preset(NamedTuple):
    skipped_keys: tuple[str, ...]
    token_aligner: str


PRECISIONS = ("float32", "float16", "bfloat16")  # from the highest to the lowest
GROUPINGS = ("logical", "raw")
TOKEN_ALIGNERS = ("concat_steps", "smart", "none")
PRESETS = {
    "raw": Preset((), "none"),
    "sglang_dev": Preset(("rank",), "none"),
    "sglang_megatron": Preset(("rank", "step"), "concat_steps"),
}
