"""SmolLM2 for the tests of real engines. transformers in float32 is the truth."""

import pytest
import torch

from logitcheck.runners.models.loading import load_model, load_tokenizer
from support.real_servers import MODEL, call, program

# It has tokens that end inside a character, and the one that ends a text.
TEXT = (
    "The lighthouse on Skerry Point was built in 1874, and the keeper wrote 東京 in her logbook.<|im_end|>\n"
)


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    """`gguf(name)` is the model's file with those weights, or with that mistake."""
    program("llama-server")
    from huggingface_hub import snapshot_download

    from support.gguf_model import convert

    source = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    folder = tmp_path_factory.mktemp("gguf")
    mistakes = {"F16": {}, "rotary base": {"rope_base": 1e4}, "unpermuted": {"permute": False}}

    def make(name):
        if (path := folder / f"{name}.gguf").exists():
            return path
        if name in mistakes:
            return convert(source, path, **mistakes[name])
        call("llama-quantize", make("F16"), path, name, 1)
        return path

    yield make
    for path in folder.iterdir():
        path.unlink()


@pytest.fixture(scope="module")
def reference():
    return load_model(MODEL)


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(MODEL)


@pytest.fixture(scope="module")
def truth(reference, tokenizer):
    tokens = tokenizer.encode(TEXT)
    with torch.no_grad():
        return tokens, reference(torch.tensor([tokens])).logits[0, :-1]
