"""What a check may ask of the model under test, wherever and in whatever framework it runs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from logitcheck.traces.facts import Facts
from logitcheck.traces.recording import Step
from logitcheck.traces.store import ACTIVATION_MEMORY
from logitcheck.traces.trace import Trace

LONGEST_ELSEWHERE = 512  # tokens; recording is slower outside torch
DETACHED = "It cuts its output off from the gradient"  # the message of a crash in which nothing was raised


class UnsupportedError(Exception):
    """The model has no way to do what was asked, as opposed to failing at it. The message completes "it"."""

    def __init__(self, message: str, is_offered: bool = False) -> None:
        super().__init__(message, is_offered)
        self.message, self.is_offered = message, is_offered  # its signature says that it can

    def __str__(self) -> str:
        return self.message


class CrashError(Exception):
    """The model's own code raised. An error of ours, or a lack of memory, is never this."""

    def __init__(self, module: str, message: str, refusal: str = "") -> None:
        super().__init__(module, message, refusal)
        self.module, self.message = module, message
        self.refusal = refusal  # the error's type, if the model raised it on purpose to turn the input down

    def __str__(self) -> str:
        return self.message


class Variation(NamedTuple):
    """Slightly other weights, or other random numbers. Both sides are varied alike."""

    seed: int = 0
    factor: float = 1.0  # on every weight and every float argument
    moved: Collection[str] = ()  # weights of all zeros or all ones, that get values as if trained a little
    is_patterned: bool = False  # their elements move by different amounts


class Request(NamedTuple):
    steps: Sequence[Step]
    is_widened: bool = False  # run a 16-bit model in float32, where a far smaller fault shows
    backward: bool = False
    is_training: bool = False
    variation: Variation = Variation()
    operations: bool = False  # also log what happens inside modules, from which the faulty lines are found
    transposed: Collection[str] = ()  # the weights whose gradients are to be sketched by columns
    memory: int = ACTIVATION_MEMORY  # the bytes of activations that may stay in memory
    limit: float = math.inf  # and that may be kept at all


class Runner(ABC):
    facts: Facts
    why_not_widened = ""  # why it cannot run a 16-bit model in float32, if it cannot
    is_exported = False  # if so, it takes only the inputs that it was exported with
    max_tokens: float = math.inf  # in one sequence
    longest_whole: float = math.inf  # of a sequence that is run only to reach a far position

    @contextmanager
    def started(self) -> Iterator[None]:
        """Encloses one check. Afterwards the model is as it was."""
        yield

    @abstractmethod
    def record(self, request: Request) -> Trace:
        """Run the steps in order, from the model's first state.

        It raises `UnsupportedError`, `CrashError`, or `TooLargeError` past the request's limit.
        """

    def tensors(self) -> Mapping[str, Tensor] | None:
        """The weights and buffers that `facts` names, if they can be had."""
        return None

    def has_parameter(self, name: str) -> bool:
        """Whether the model's signature names it."""
        return False

    def call_module(self, name: str, argument: Tensor) -> Tensor | None:
        """What a module gives for one tensor, if it can be called so. Quantised weights are read by it."""
        return None
