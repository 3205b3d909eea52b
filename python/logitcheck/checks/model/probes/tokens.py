"""The token ids that probes are made of."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from logitcheck.checks.model.probes.inputs import sequence_of
from logitcheck.runners.models.prompts import LONG_PROMPT

_SPECIAL = ("token_id", "token_index")
_OF_TEXT = re.compile("(pad|bos|eos|sep|unk|cls|mask|decoder_start)_")
_SEQUENCE_STRIDE = 131  # between the starts of sequences that are cut from one text


class TokenSource:
    """Real text where there is a tokenizer, and seeded ids otherwise."""

    def __init__(self, vocabulary: int, tokenizer: Any, seed: int, settings: Mapping[str, Any]) -> None:
        named = [
            (name, token)
            for name, value in settings.items()
            for token in (value if type(value) is list else [value])
            if name.endswith(_SPECIAL) and type(token) is int and 0 <= token < vocabulary
        ]
        of_media = {token for name, token in named if not _OF_TEXT.match(name)}
        rare = [*(token for _, token in named), 0, vocabulary - 1, *getattr(tokenizer, "all_special_ids", ())]
        self._rare = [token for token in dict.fromkeys(rare) if token not in of_media and token < vocabulary]
        self._generator = torch.Generator().manual_seed(seed)
        self._ordinary = torch.ones(vocabulary)
        # Some models take a padding or an image token as an instruction.
        self._ordinary[[token for _, token in named]] = 1e-30
        self._text = None if tokenizer is None else sequence_of(LONG_PROMPT, tokenizer, vocabulary)

    def batch(self, sequences: int, length: int) -> Tensor:
        if self._text is None:
            ids = torch.multinomial(self._ordinary, sequences * length, True, generator=self._generator)
            return ids.view(sequences, length)
        starts = _SEQUENCE_STRIDE * torch.arange(sequences)[:, None]
        return self._text[(starts + torch.arange(length)) % len(self._text)]

    def with_rare(self, ids: Tensor, stride: int) -> Tensor:
        """With a special id, or the vocabulary's first or last, at every `stride`-th place."""
        ids = ids.clone()
        places = ids[:, 2::stride]
        if self._rare:
            places.copy_(
                torch.tensor(self._rare)[torch.arange(places.numel()).view(places.shape) % len(self._rare)]
            )
        return ids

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
