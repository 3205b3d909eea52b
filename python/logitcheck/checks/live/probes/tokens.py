"""The token ids that probes are made of, and the user's own inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.checks.live.probes.landmarks import settings_of
from logitcheck.checks.live.probes.probe import Batch
from logitcheck.errors import InputError, reason
from logitcheck.runners.models.prompts import LONG_PROMPT

_SPECIAL = ("token_id", "token_index")
_SEQUENCE_STRIDE = 131  # between the starts of sequences that are cut from one text


class Tokens:
    """Real text where there is a tokenizer, and seeded ids otherwise."""

    def __init__(self, vocabulary: int, tokenizer: Any, seed: int, special: Sequence[int] = ()) -> None:
        self._vocabulary, self._tokenizer = vocabulary, tokenizer
        self._generator = torch.Generator().manual_seed(seed)
        self._ordinary = torch.ones(vocabulary)
        # Some models take a padding or an image token as an instruction.
        self._ordinary[[token for token in special if 0 <= token < vocabulary]] = 1e-30
        self._text = None if tokenizer is None else self._checked(self._encoded(LONG_PROMPT))

    def batch(self, sequences: int, length: int) -> Tensor:
        if self._text is None:
            ids = torch.multinomial(self._ordinary, sequences * length, True, generator=self._generator)
            return ids.view(sequences, length)
        starts = _SEQUENCE_STRIDE * torch.arange(sequences)[:, None]
        return self._text[(starts + torch.arange(length)) % len(self._text)]

    def learnable(self, sequences: int, length: int) -> Tensor:
        """Like `batch`, but with few common tokens and a rule, which a model picks up in a few steps."""
        if self._text is not None:
            return self.batch(sequences, length)
        usable = (self._ordinary == 1).nonzero()[:, 0]
        frequencies = torch.arange(1, len(usable) + 1) ** -1.5
        ranks = torch.multinomial(frequencies, sequences * length, True, generator=self._generator)
        ranks = ranks.view(sequences, length)
        ranks[:, 1::2] = ranks[:, : length - 1 : 2] // 2
        return usable[ranks]

    def given(self, inputs: Any) -> Batch:
        """Text, ids or a tokenizer's output, for one or more sequences, which are padded on the right."""
        if isinstance(inputs, Mapping):
            if "input_ids" not in inputs or set(inputs) - {"input_ids", "attention_mask", "token_type_ids"}:
                raise InputError(
                    f"inputs must hold input_ids and may hold attention_mask, not {list(inputs)}"
                )
            batch = self.given(inputs["input_ids"])
            if inputs.get("attention_mask") is None:
                return batch
            mask = torch.atleast_2d(_tensor(inputs["attention_mask"]))
            if mask.shape != batch.ids.shape or not mask.any(-1).all():
                raise InputError("attention_mask must have the shape of input_ids, and a token in every row")
            return Batch(batch.ids, mask != 0)
        if hasattr(inputs, "tolist"):
            inputs = inputs.tolist()
        is_several = isinstance(inputs, list | tuple) and inputs and not isinstance(inputs[0], int | float)
        rows = [
            self._checked(self._encoded(row) if isinstance(row, str) else _tensor(row))
            for row in (inputs if is_several else [inputs])
        ]
        pad = torch.nn.utils.rnn.pad_sequence
        return Batch(pad(rows, batch_first=True), pad([row >= 0 for row in rows], batch_first=True))

    def _encoded(self, text: str) -> Tensor:
        if self._tokenizer is None:
            raise InputError("inputs are text, so a tokenizer is needed")
        encoded = self._tokenizer.encode(text)
        return _tensor(getattr(encoded, "ids", encoded))

    def _checked(self, ids: Tensor) -> Tensor:
        if not ids.numel():
            raise InputError("an input has no tokens")
        if ids.ndim != 1 or ids.is_floating_point() or ids.dtype == torch.bool:
            raise InputError("inputs must be text or integer token ids, for one sequence or a list of them")
        if len(unknown := ids[(ids < 0) | (ids >= self._vocabulary)]):
            raise InputError(f"token id {unknown[0]} is outside the models' vocabulary of {self._vocabulary}")
        return ids.long()


def special_tokens(model: nn.Module) -> list[int]:
    settings = getattr(getattr(model, "config", None), "__dict__", {}) | settings_of(model)
    return [value for name, value in settings.items() if name.endswith(_SPECIAL) and type(value) is int]


def _tensor(values: Any) -> Tensor:
    try:
        return torch.as_tensor(values).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"inputs cannot be read as token ids: {reason(error)}") from error
