"""Tells whether two implementations of a language model give the same distribution.

Names resolve on first use, so that importing the package does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_EXPORTS = {
    "logitcheck.dumps.dumper": ("Dumper",),
    "logitcheck.dumps.pipeline": ("compare_dumps",),
    "logitcheck.checks.comparison": (
        "ComparisonStream",
        "WeakCheckWarning",
        "assert_logits_close",
        "compare",
    ),
    "logitcheck.checks.fingerprint": ("fingerprint",),
    "logitcheck.checks.monitor": ("MismatchMonitor",),
    "logitcheck.checks.result": ("Comparison",),
    "logitcheck.formats.fingerprint": ("Fingerprint",),
    "logitcheck.harness.golden": ("check_golden",),
    "logitcheck.harness.golden_result": ("GoldenResult",),
    "logitcheck.harness.record": ("record_golden",),
    "logitcheck.ops": (
        "Logits",
        "TokenStats",
        "VocabShard",
        "build_info",
        "entropy",
        "kl_divergence",
        "log_softmax",
        "logprobs",
        "token_stats",
        "topk_logprobs",
    ),
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_OF)

if TYPE_CHECKING:
    from logitcheck.checks.comparison import ComparisonStream as ComparisonStream
    from logitcheck.checks.comparison import WeakCheckWarning as WeakCheckWarning
    from logitcheck.checks.comparison import assert_logits_close as assert_logits_close
    from logitcheck.checks.comparison import compare as compare
    from logitcheck.checks.fingerprint import fingerprint as fingerprint
    from logitcheck.checks.monitor import MismatchMonitor as MismatchMonitor
    from logitcheck.checks.result import Comparison as Comparison
    from logitcheck.dumps.dumper import Dumper as Dumper
    from logitcheck.dumps.pipeline import compare_dumps as compare_dumps
    from logitcheck.formats.fingerprint import Fingerprint as Fingerprint
    from logitcheck.harness.golden import check_golden as check_golden
    from logitcheck.harness.golden_result import GoldenResult as GoldenResult
    from logitcheck.harness.record import record_golden as record_golden
    from logitcheck.ops import Logits as Logits
    from logitcheck.ops import TokenStats as TokenStats
    from logitcheck.ops import VocabShard as VocabShard
    from logitcheck.ops import build_info as build_info
    from logitcheck.ops import entropy as entropy
    from logitcheck.ops import kl_divergence as kl_divergence
    from logitcheck.ops import log_softmax as log_softmax
    from logitcheck.ops import logprobs as logprobs
    from logitcheck.ops import token_stats as token_stats
    from logitcheck.ops import topk_logprobs as topk_logprobs
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'logitcheck' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_MODULE_OF[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
