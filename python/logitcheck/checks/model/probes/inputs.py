"""The user's own inputs: text, token ids, a processor's output, or arguments by position."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from logitcheck.checks.model.probes.probe import TokenBatch
from logitcheck.errors import InputError, reason
from logitcheck.formats.arrays import as_tensor
from logitcheck.runners.models.casting import copy_of
from logitcheck.traces.facts import Facts
from logitcheck.traces.layout import grid_of
from logitcheck.traces.nested import tensors_in
from logitcheck.traces.recording import Step

_DECODER_LENGTH = 19


def parsed_inputs(
    inputs: Any, tokenizer: Any, actual: Facts, expected: Facts, *, is_function: bool
) -> TokenBatch | Step:
    """A batch for what is only tokens, and a step for anything else. `is_function` is said of expected."""
    vocabulary = min((facts.table[0] for facts in (actual, expected) if facts.table), default=None)
    if isinstance(inputs, Tensor) and inputs.is_floating_point() and (inputs.ndim > 2 or not expected.table):
        inputs = (inputs,)
    if isinstance(inputs, tuple) and (is_function or _floats(inputs)):
        return Step(_rounded(dict(enumerate(inputs)), actual))
    has_decoder = bool(expected.settings.get("is_encoder_decoder"))
    if isinstance(inputs, Mapping) and set(inputs) - {"attention_mask"} != {"input_ids"}:
        arguments: dict[str | int, Any] = {
            str(name): _as_argument(name, value) for name, value in inputs.items()
        }
        if not any(tensors_in(arguments)):
            raise InputError(f"inputs hold no tensor, only {list(inputs)}")
        if isinstance(ids := arguments.get("input_ids"), Tensor):
            _checked(ids.flatten(), vocabulary)
    elif has_decoder:
        arguments = batch_of(inputs, tokenizer, vocabulary).whole()[0].arguments
    else:
        batch = batch_of(inputs, tokenizer, vocabulary)
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        return TokenBatch(batch.ids, batch.counted, mask.dtype) if isinstance(mask, Tensor) else batch
    if has_decoder and not any(name == "labels" or str(name).startswith("decoder_in") for name in arguments):
        shape = (
            len(next(tensors_in(arguments))[1]),
            min(_DECODER_LENGTH, expected.settings.get("max_target_positions") or 99),
        )
        arguments["decoder_input_ids"] = torch.randint(
            vocabulary or 2, shape, generator=torch.Generator().manual_seed(0)
        )
    return Step(_rounded(arguments, actual), grid_of(arguments, expected.settings))


def differentiated(step: Step) -> Step:
    """The step with gradients asked for: of the inputs that require one or, if none does, of all floats."""
    if any(tensor.requires_grad for tensor in _floats(step.arguments)):
        return step

    def marked(name: str | int, value: Any) -> Any:
        is_data = isinstance(value, Tensor) and value.is_floating_point() and "mask" not in str(name)
        return value.detach().requires_grad_() if is_data else value

    return replace(step, arguments={name: marked(name, value) for name, value in step.arguments.items()})


def has_floats(step: Step) -> bool:
    return bool(_floats(step.arguments))


def batch_of(inputs: Any, tokenizer: Any, vocabulary: int | None) -> TokenBatch:
    """Text, ids or a tokenizer's output, for one or more sequences, which are padded on the right."""
    if isinstance(inputs, Mapping):
        if "input_ids" not in inputs or set(inputs) - {"input_ids", "attention_mask", "token_type_ids"}:
            raise InputError(f"a batch must hold input_ids and may hold attention_mask, not {list(inputs)}")
        batch = batch_of(inputs["input_ids"], tokenizer, vocabulary)
        if inputs.get("attention_mask") is None:
            return batch
        mask = torch.atleast_2d(_tensor(inputs["attention_mask"]))
        if mask.shape != batch.ids.shape or not mask.any(-1).all():
            raise InputError("attention_mask must have the shape of input_ids, and a token in every row")
        return TokenBatch(batch.ids, mask != 0)
    if hasattr(inputs, "tolist"):
        inputs = inputs.tolist()
    is_several = isinstance(inputs, list | tuple) and inputs and not isinstance(inputs[0], int | float)
    rows = [sequence_of(row, tokenizer, vocabulary) for row in (inputs if is_several else [inputs])]
    pad = torch.nn.utils.rnn.pad_sequence
    return TokenBatch(pad(rows, batch_first=True), pad([row >= 0 for row in rows], batch_first=True))


def sequence_of(given: Any, tokenizer: Any, vocabulary: int | None) -> Tensor:
    if isinstance(given, str):
        if tokenizer is None:
            raise InputError("inputs are text, so a tokenizer is needed")
        if isinstance(tokenizer, str) or not hasattr(tokenizer, "encode"):
            raise InputError(f"tokenizer must be a loaded tokenizer, not a {type(tokenizer).__name__}")
        encoded = tokenizer.encode(given)
        given = getattr(encoded, "ids", encoded)
    return _checked(_tensor(given), vocabulary)


def _checked(ids: Tensor, vocabulary: int | None) -> Tensor:
    if not ids.numel():
        raise InputError("an input has no tokens")
    if ids.ndim != 1 or ids.is_floating_point() or ids.dtype == torch.bool:
        raise InputError(
            "inputs must be text or integer token ids, for one sequence or a list of them; "
            "give other arguments as a tuple or a dict"
        )
    if len(unknown := ids[(ids < 0) | (ids >= (vocabulary or 1 << 62))]):
        raise InputError(f"token id {unknown[0]} is outside the models' vocabulary of {vocabulary}")
    return ids.long()


def _as_argument(name: str, value: Any) -> Any:
    """A processor gives arrays or lists unless it is asked for tensors."""
    if (
        isinstance(value, list)
        and value
        and hasattr(value[0], "__array__")
        and not isinstance(value[0], Tensor)
    ):
        return torch.stack([as_tensor(item) for item in value])
    if isinstance(value, list) and str(name).endswith(("_ids", "_mask", "labels")):
        return torch.atleast_2d(_tensor(value))
    return as_tensor(value)


def _rounded(arguments: dict[str | int, Any], actual: Facts) -> dict[str | int, Any]:
    """Both sides get images and the like in the dtype of actual's weights, as its user gives them."""

    def rounded(tensor: Tensor) -> Tensor:
        is_cast = (
            tensor.is_floating_point()
            and tensor.ndim > 1
            and actual.dtype
            and actual.dtype.itemsize < tensor.itemsize
        )
        copy = copy_of(tensor.detach(), dtype=actual.dtype if is_cast else None)
        return copy.detach().requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, rounded, arguments)


def _floats(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in tensors_in(value) if tensor.is_floating_point()]


def _tensor(values: Any) -> Tensor:
    try:
        return torch.as_tensor(values).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"inputs cannot be read as token ids: {reason(error)}") from error
