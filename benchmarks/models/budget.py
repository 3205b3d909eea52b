"""The activations that a check of Llama 3.1 8B keeps, by counting: python -m benchmarks.models.budget

The model has the real one's depth, context and rotary scaling, and a 64th of each width. Every kept tensor is
a row of such a width for each token, so the count is a 64th of the real one's. So is the limit.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

import logitcheck as lc
from logitcheck.traces.store import ACTIVATION_LIMIT, ACTIVATION_MEMORY, Store

from .tiny import cast

_SHRINK, _GIB = 64, 1 << 30
_WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
_ROTARY = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


class Counter:
    """A tensor counts until its store is closed or let go, as in a temporary file."""

    def __init__(self) -> None:
        self.peak, self._held = 0, weakref.WeakKeyDictionary[Store, int]()
        self._put, self._close = Store.put, Store.close

    def put(self, store: Store, tensor: Tensor) -> Callable[[], Tensor]:
        load = self._put(store, tensor)
        if not store.is_full:
            self._held[store] = store.size
            self.peak = max(self.peak, sum(self._held.values()))
        return lambda _=store: load()  # type: ignore[misc]

    def close(self, store: Store) -> None:
        self._close(store)
        self._held.pop(store, None)

    def counting(self) -> Any:
        return mock.patch.multiple(
            Store, put=lambda *given: self.put(*given), close=lambda store: self.close(store)
        )


def main() -> None:
    torch.manual_seed(0)
    widths: dict[str, Any] = {name: width // _SHRINK for name, width in _WIDTHS.items()}
    config = transformers.LlamaConfig(
        **widths,
        num_hidden_layers=32,
        num_attention_heads=4,
        num_key_value_heads=1,
        max_position_embeddings=131072,
        rope_parameters=_ROTARY | {"rope_theta": 5e5, "original_max_position_embeddings": 8192},
        initializer_range=0.1,
    )
    expected, peaks, verdicts = transformers.LlamaForCausalLM(config).eval(), [], []
    sizes: dict[str, Any] = {
        "activation_limit": ACTIVATION_LIMIT // _SHRINK,
        "activation_memory": ACTIVATION_MEMORY // _SHRINK,
    }
    for title, probes in (("faithful", None), ("rotary scaling lost", "long")):
        actual, counter = cast(expected, torch.bfloat16), Counter()
        actual.model.rotary_emb.inv_freq[-1] *= 8 if probes else 1
        with counter.counting():
            result = lc.check_model(actual, expected, probes=probes, **sizes)
        verdicts.append(result.status)
        peaks.append(_SHRINK * counter.peak)
        print(f"{title}: {peaks[-1] / _GIB:.2f} GiB at once\n  {result.headline}")
        print(
            *(f"  {run.title}: {run.remark or f'{run.tokens} tokens judged'}" for run in result.probes),
            sep="\n",
        )
    sys.exit(max(peaks) > 4 * _GIB or verdicts != ["passed", "failed"])


if __name__ == "__main__":
    main()
