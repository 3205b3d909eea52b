"""Loading Hugging Face models. transformers is optional, so only this module imports it."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from typing import Any

import torch

from logitcheck.errors import InputError, reason


@contextmanager
def _loading(what: str, name: str, trust_remote_code: bool) -> Iterator[Any]:
    try:
        import transformers
    except ImportError as error:
        raise InputError("models and tokenizers need transformers: pip install 'logitcheck[hf]'") from error
    if name.startswith((".", os.sep)) and not os.path.isdir(name):
        raise InputError(f"{name}: no such folder")
    logging = transformers.utils.logging
    hide_bars = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # the hub, the loaders and a model's own code share no base class
        if not trust_remote_code and _has_own_code(transformers, name):
            raise InputError(
                f"{name}: it comes with its own code; to run that, give --trust-remote-code"
            ) from error
        raise InputError(f"{name}: cannot load the {what}: {reason(error)}") from error
    finally:
        if hide_bars:
            logging.enable_progress_bar()


def _has_own_code(transformers: Any, name: str) -> bool:
    readers = (
        lambda: transformers.PretrainedConfig.get_config_dict(name)[0],
        lambda: transformers.models.auto.tokenization_auto.get_tokenizer_config(name),
    )
    with suppress(OSError, ValueError):  # then there is no model here at all
        return any("auto_map" in read() for read in readers)
    return False


def _dtype_keyword(transformers: Any) -> str:
    """A `Subprocess` may load the model with any release."""
    release = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    return "dtype" if release >= (4, 56) else "torch_dtype"


def _auto_class(transformers: Any, name: str) -> Any:
    """Most image-text models are registered only as such, though they also take plain token ids."""
    with suppress(OSError, ValueError):  # the loader has the better message
        config, auto = transformers.PretrainedConfig.get_config_dict(name)[0], transformers.models.auto
        kind, has_own_code = config.get("model_type"), "AutoModelForCausalLM" in config.get("auto_map", ())
        is_causal = has_own_code or kind in auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        image_text = getattr(auto.modeling_auto, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", ())
        is_bare = config.get("architectures") == [auto.modeling_auto.MODEL_MAPPING_NAMES.get(kind)]
        if is_bare and kind in auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:  # an embedding model
            return transformers.AutoModel
        if not is_causal and kind in image_text:
            return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def checked_device(device: str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use the device {device!r}: {reason(error)}") from error


def load_model(
    name: str,
    *,
    dtype: str = "float32",
    device: str = "cpu",
    attention: str | None = None,
    trust_remote_code: bool = False,
) -> torch.nn.Module:
    checked_device(device)
    with _loading("model", name, trust_remote_code) as transformers:
        model, outcome = _auto_class(transformers, name).from_pretrained(
            name,
            **{_dtype_keyword(transformers): getattr(torch, dtype)},
            attn_implementation=attention,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    # transformers fills a missing weight with random numbers, and a golden file of those is worthless.
    if missing := sorted(outcome["missing_keys"]):
        raise InputError(
            f"{name}: the checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}"
        )
    return model.to(device).eval()


def load_tokenizer(name: str, *, trust_remote_code: bool = False) -> Any:
    with _loading("tokenizer", name, trust_remote_code) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    # Given only a model's config, transformers builds a tokenizer that has no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name}: there is no tokenizer here; name one with --tokenizer")
    return tokenizer


def token_decoder(tokenizer: Any) -> Callable[[int], str]:
    size = len(tokenizer) if isinstance(tokenizer, Sized) else math.inf
    piece_of = getattr(tokenizer, "convert_ids_to_tokens", lambda _: "")

    def decode(token: int) -> str:
        if not 0 <= token < size:
            return ""
        text = tokenizer.decode([token])
        # SentencePiece drops the space that starts a text, and so that of any token on its own.
        starts_word = str(piece_of(token)).startswith("\u2581") and not text.startswith(" ")
        return " " * starts_word + text

    return decode
