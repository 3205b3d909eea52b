"""Loading Hugging Face models."""

import pytest
import torch

from logitcheck.runners.models.calling import call_for_logits
from logitcheck.runners.models.loading import load_model


@pytest.mark.slow
def test_an_image_text_model_loads_and_takes_ids(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Mistral3Config(
        text_config={"model_type": "mistral", "vocab_size": 64, "num_key_value_heads": 1, **sizes},
        vision_config={"model_type": "pixtral", **sizes},
    )
    saved = transformers.Mistral3ForConditionalGeneration(config).eval()
    saved.save_pretrained(tmp_path)
    logits = call_for_logits(load_model(str(tmp_path)), [1, 2, 3])
    torch.testing.assert_close(logits, saved(torch.tensor([[1, 2, 3]])).logits)
