"""Models that are no decoder of token ids: encoders, speech, images, embeddings and lone kernels."""

import copy

import numpy as np
import pytest
import torch
import transformers
from benchmarks.models.tiny import cast
from torch import nn
from torch.nn import functional

import logitcheck as lc
from support.live_models import plain_pair, tiny_llava

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DTYPES = [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16]
TEXTS = ["translate English to German: The house by the river is wonderful.", "summarize: It rained."]


def assert_passes_until_replaced(expected, dtype, name, replacement, **options):
    actual = cast(expected, dtype)
    result = lc.check_model(actual, expected, **options)
    assert result.passed, str(result)
    actual.set_submodule(name, replacement)
    result = lc.check_model(actual, expected, **options)
    assert [fault.module for fault in result.faults] == [name], str(result)
    assert result.expected_module == name


@pytest.mark.parametrize(
    "inputs", [None, pytest.param([[5, 6, 7, 8, 9, 1], [9, 8, 1]], marks=pytest.mark.slow)]
)
def test_an_encoder_decoder_needs_no_inputs(inputs):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    model = transformers.T5ForConditionalGeneration(config).eval()
    name, probes = "encoder.block.1.layer.1.DenseReluDense.act", None if inputs else ["padded", "decode"]
    assert_passes_until_replaced(model, torch.float32, name, nn.GELU(), inputs=inputs, probes=probes)


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bug_in_the_encoder_of_t5(dtype):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    inputs = tokenizer(TEXTS, text_target=["Das Haus am Fluss ist schön.", "Regen."], padding=True)
    name = "encoder.block.3.layer.1.DenseReluDense.act"
    options = {"inputs": inputs, "tokenizer": tokenizer, "probes": ["short", "backward"]}
    assert_passes_until_replaced(model, dtype, name, nn.GELU(), **options)


@pytest.mark.slow
@pytest.mark.pretrained
def test_a_bug_in_the_encoder_of_whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    seconds = np.arange(48_000) / 16_000
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    inputs = extractor(np.sin(900 * seconds * (1 + seconds)), sampling_rate=16_000)
    name = "model.encoder.layers.2.activation_fn"
    assert_passes_until_replaced(model, torch.float32, name, nn.GELU("tanh"), inputs=inputs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bug_in_the_tower_of_llava(dtype):
    model, inputs = tiny_llava()
    name = next(name for name, _ in model.named_modules() if name.endswith("layers.1.mlp.activation_fn"))
    assert_passes_until_replaced(model, dtype, name, nn.GELU(), inputs=inputs, probes=["backward"])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bug_in_a_resnet(dtype):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2], num_labels=10)
    model, name = transformers.ResNetForImageClassification(config).eval(), "resnet.encoder.stages.1.layers.0"
    inputs = {"pixel_values": torch.randn(2, 3, 32, 32)}
    assert_passes_until_replaced(model, dtype, f"{name}.layer.1.activation", nn.LeakyReLU(), inputs=inputs)


@pytest.mark.slow
@pytest.mark.pretrained
def test_a_wrong_epsilon_in_a_trained_resnet():
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    name = "resnet.encoder.stages.2.layers.3.layer.1.normalization"
    norm = copy.deepcopy(model.get_submodule(name))
    norm.eps = 0.1  # its variances are near 100
    images = torch.randn(1, 3, 96, 96, generator=torch.manual_seed(0))
    assert_passes_until_replaced(model, torch.float32, name, norm, inputs=(images,))


def test_an_encoder_is_judged_on_its_embeddings():
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=99)).eval()
    assert_passes_until_replaced(model, torch.float32, "pooler.activation", nn.Softsign(), probes="padded")


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(context, rows, gain, forgets):
        scale = (rows.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        context.save_for_backward(rows.float() * scale, scale, gain)
        context.forgets = forgets
        return (rows * scale * gain).to(rows.dtype)

    @staticmethod
    def backward(context, gradient):
        normed, scale, gain = context.saved_tensors
        weighted = gradient.float() * gain
        along = 0 if context.forgets else (weighted * normed).mean(-1, keepdim=True)
        return (weighted - normed * along) * scale, (gradient * normed).sum(0), None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_is_given_as_two_functions(dtype):
    def plain(rows, gain):
        return functional.rms_norm(rows, gain.shape, gain, 1e-6)

    torch.manual_seed(0)
    inputs = torch.randn(33, 64).to(dtype), (1 + 0.1 * torch.randn(64)).to(dtype)
    assert lc.check_model(lambda *given: FusedNorm.apply(*given, False), plain, inputs=inputs)
    result = lc.check_model(lambda *given: FusedNorm.apply(*given, True), plain, inputs=inputs)
    assert (result.passed, result.probe) == (False, "backward")
    assert "along = 0 if context.forgets" in str(result)
    assert lc.check_model(lambda *given: 1.001 * plain(*given), plain, inputs=inputs).probe == "inputs"


@pytest.mark.parametrize(
    "wrong",
    [
        lambda rows: (rows.sin(), rows.cos().T.contiguous()),
        lambda rows: (rows.cos(), rows.sin()),
        lambda rows: (rows.sin(), rows.cos()[:-1]),
        lambda rows: (rows.sin(), rows.mul_(2).div(2).cos()),
    ],
)
def test_every_output_and_every_argument_counts(wrong):
    inputs = (torch.randn(40, 40, generator=torch.manual_seed(0)),)
    assert not lc.check_model(wrong, lambda rows: (rows.sin(), rows.cos()), inputs=inputs, probes=[])


def test_a_slice_reaches_the_kernel_with_its_strides():
    rows = torch.randn(32, 128)[:, :64]
    assert lc.check_model(torch.sin, torch.sin, inputs=(rows,))
    assert not lc.check_model(lambda x: x.as_strided(x.shape, (64, 1)).sin(), torch.sin, inputs=(rows,))


def test_a_language_models_second_head_is_judged():
    def with_values(model, squash):
        return lambda ids: {"logits": (logits := model(ids)), "values": squash(logits[..., 0])}

    actual, expected = plain_pair()
    reference = with_values(expected, torch.tanh)
    assert lc.check_model(with_values(actual, torch.tanh), reference, probes="short")
    assert not lc.check_model(with_values(actual, torch.sigmoid), reference, probes="short")


def test_an_error_is_given_as_a_share_of_the_size_or_as_a_factor():
    rows = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    signs = torch.arange(256) % 2 * 2 - 1
    result = lc.check_model(lambda x: x * (1 + 0.01 * signs), torch.clone, inputs=(rows,))
    assert result.modules[0].error == pytest.approx(0.01, rel=0.02)
    assert "times expected's" not in str(result)
    for factor in (15, -1, 1.0002):
        result = lc.check_model(lambda x, factor=factor: x * factor, torch.clone, inputs=(rows,))
        assert f"is {factor} times expected's" in " ".join(str(result).split())
