"""Looking into modules whose tensors have no row for each token, such as experts, which see only some.

No record can match theirs. So expected's module is run on the same arguments, and its output used instead.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.checks.live.subjects import Subjects
from logitcheck.replay.tensors.matching import row_errors
from logitcheck.runners.models.borrowing import borrowed, is_plain


class StandIns:
    """`first_wrong` is the first of the modules whose own output was off by more than `tolerance`."""

    def __init__(self, subjects: Subjects, dtype: torch.dtype, tolerance: float) -> None:
        self._subjects, self._dtype, self._tolerance = subjects, dtype, tolerance
        self.first_wrong: str | None = None

    @contextmanager
    def replacing(self, names: Sequence[str]) -> Iterator[None]:
        with ExitStack() as hooks:
            for name in names:
                module, hook = self._subjects.actual.modules[name], partial(self._replace, name)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield

    def _replace(self, name: str, _: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        arguments = [*args, *kwargs.values()]
        # Any other argument, such as a cache, could be written to a second time.
        is_pure = all(isinstance(one, Tensor | int | float | None) for one in arguments)
        if not (is_pure and isinstance(output, Tensor) and output.is_floating_point() and output.numel()):
            return None
        subjects = self._subjects
        stand_in, device = subjects.expected.modules[subjects.aliases[name]], subjects.expected.device
        values: dict[Tensor, Tensor] = {
            weight: weight.detach().to(subjects.pairing.dtype).to(self._dtype)
            for weight in filter(is_plain, stand_in.parameters())
        }
        copies = [one.to(device, copy=True) if isinstance(one, Tensor) else one for one in arguments]
        with borrowed(stand_in, values):
            right = stand_in(*copies[: len(args)], **dict(zip(kwargs, copies[len(args) :], strict=True)))
        right = right.to(output).view_as(output)
        if not row_errors(output.reshape(1, -1), right.reshape(1, -1))[0] <= self._tolerance:
            self.first_wrong = self.first_wrong or name
        return right
