"""Find the layer at which a port of a model goes wrong.

A small Llama is dumped twice: as it is, and in bfloat16 with the wrong activation in one MLP. The report
passes over the rounding in the layers before it and names that module first.
"""

import copy
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import logitcheck as lc


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=1000, hidden_size=128, intermediate_size=256, num_hidden_layers=6, num_attention_heads=4
    )
    reference = LlamaForCausalLM(config).eval()
    port = copy.deepcopy(reference).bfloat16()
    port.model.layers[2].mlp.act_fn = torch.nn.GELU()  # the bug: Llama uses SiLU
    input_ids = torch.randint(config.vocab_size, (2, 32))

    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        baseline, target = Path(directory, "reference"), Path(directory, "port")
        for model, path in (reference, baseline), (port, target):
            with lc.Dumper(model, path):
                model(input_ids)
        # The same as: logitcheck dumps --baseline-path reference --target-path port
        print(lc.compare_dumps(baseline, target))


if __name__ == "__main__":
    main()
