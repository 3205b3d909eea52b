"""Running each variant of a model, with the logits cached on disk."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .subjects import Subject, train
from .variants import STOCK, Variant

TRAINING_STEPS = 32
_LEARNING_RATE = 3e-4


@dataclass
class Runs:
    subject: Subject
    cache_dir: Path

    @cached_property
    def stock(self) -> Any:
        return self.subject.load(self.cache_dir)

    def applies(self, variant: Variant, dtype: str, trained: bool) -> bool:
        has_experts = self.subject.has_experts
        has = {"rope": "gpt2" not in self.subject.name, "experts": has_experts, "dense": not has_experts}
        has |= {"float32": dtype == "float32", "training": trained, "equal weights": not trained}
        return all(has[need] for need in variant.needs)

    def logits(self, variant: Variant, dtype: str, trained: bool) -> Tensor:
        """On a fixed batch; if `trained`, after training this variant on its own from the stock weights."""
        if not trained and variant.edit is not None:
            return variant.edit(self.logits(replace(variant, name=STOCK.name, edit=None), dtype, trained))
        path = self.cache_dir / f"{self.subject.name} {dtype} {variant.name}{' trained' * trained}.pt"
        if not path.exists():
            model = variant.build(self.stock, getattr(torch, dtype))
            if trained:
                batches = self.subject.batches(TRAINING_STEPS, seed=1)
                train(model, partial(variant.logits, model), batches, _LEARNING_RATE)
            with torch.no_grad():
                torch.save(variant.logits(model, self.subject.test_batch()), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return torch.load(path)
