"""The checks on a device that is not the CPU. A back end cannot be removed, so they run in one subprocess."""

import copy
import gc
from contextlib import contextmanager
from functools import partial
from itertools import cycle

import pytest
import torch
from benchmarks.models.families import FAMILIES, on_output
from benchmarks.models.scoring import CHANGES
from benchmarks.models.tiny import cast, tiny_model
from torch import nn

import logitcheck as lc
from support.device_process import device_process, on_the_device
from support.live_models import VOCABULARY, plain_pair
from support.stand_in_device import NAME as CARD
from support.stand_in_device import memory

F32, BF16 = "float32", "bfloat16"
# Where actual and expected are, and torch's default device.
PLACES = {
    "both": (CARD, CARD, None),
    "actual": (CARD, "cpu", None),
    "expected": ("cpu", CARD, None),
    "default": (CARD, CARD, CARD),
}
IDS = torch.arange(3, 25).view(2, 11)
SLOPE = 1.702


@pytest.fixture(scope="module")
def worker():
    with device_process() as process:
        yield process


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def everywhere(*quick):
    return pytest.mark.parametrize("place", [one if one in quick else slow(one) for one in PLACES])


def in_turn(cases):
    return [slow(place, *case) for place, case in zip(cycle(PLACES), cases)]


@contextmanager
def placed(place, *models):
    """Moves the models to their places. Both random states must be as before when the block ends."""
    *devices, default = PLACES[place]
    models = [model.to(device) for model, device in zip(models, devices, strict=False)]
    torch.manual_seed(7)
    before = random_states()
    torch.set_default_device(default)
    try:
        yield models
    finally:
        torch.set_default_device(None)
    assert random_states() == before, "a random state has changed"


def random_states():
    return [torch.get_rng_state().tolist(), getattr(torch, CARD).get_rng_state().tolist()]


def plain(dtype=F32):
    return plain_pair(getattr(torch, dtype))


def family_pair(family, dtype=F32):
    parts, expected = FAMILIES[family].pair(getattr(torch, dtype))
    return parts, copy.deepcopy(expected)


def assert_passes(result):
    assert result.passed, str(result)


def assert_names(result, module):
    assert (result.passed, result.module) == (False, module), str(result)


def bits_of(model):
    with torch.no_grad():
        output = model(IDS.to(next(model.parameters()).device))
    tensors = [getattr(output, "logits", output), *model.state_dict().values()]
    return [(one.dtype, one.device, one.cpu().flatten().view(torch.uint8).tolist()) for one in tensors]


@on_the_device
def test_the_stand_in_is_as_strict_as_a_card():
    gc.collect()
    before, host_state = memory.current, random_states()[0]
    weight = nn.Parameter(torch.randn(4, 8, device=CARD))
    assert (type(weight), type(weight.data), weight.device.type) == (nn.Parameter, torch.Tensor, CARD)
    assert (memory.current - before, random_states()[0]) == (128, host_state)
    (weight.T[1] * torch.tensor(3.0)).sum().backward()
    assert weight.grad.sum(0).tolist() == [0, 12, 0, 0, 0, 0, 0, 0]
    for mixed in (lambda: weight + torch.ones(8), lambda: torch.ones(4)[weight[0, :1].long()]):
        with pytest.raises(RuntimeError, match="one device"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        weight.detach().numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(2, device=CARD, generator=torch.Generator())
    with memory.limited(spare=127), pytest.raises(torch.OutOfMemoryError):
        weight.clone()
    weight = None
    gc.collect()
    assert memory.current == before


@everywhere(*PLACES)
@pytest.mark.parametrize("dtype", [slow(F32), BF16])
@on_the_device
def test_a_sound_model_passes_and_a_fault_is_located(place, dtype):
    with placed(place, *plain(dtype)) as (actual, expected):
        before = bits_of(actual), bits_of(expected)
        assert_passes(lc.check_model(actual, expected, probes=["short", "backward"]))
        assert (bits_of(actual), bits_of(expected)) == before
        on_output(actual.body[2], lambda y: y * 1.05)
        assert_names(lc.check_model(actual, expected), "body.2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "family", "dtype"),
    in_turn([("llama", BF16), ("mixtral", F32), ("port", F32), ("mixtral", BF16)]),
)
@on_the_device
def test_a_sound_language_model_passes_every_probe(place, family, dtype):
    parts, expected = family_pair(family, dtype)
    with placed(place, parts.model, expected) as models:
        result = lc.check_model(*models, max_tokens=100)
    assert_passes(result)
    assert {run.name for run in result.probes if run.status != "passed"} <= {"reordered"}, str(result)


@pytest.mark.parametrize(
    ("place", "family", "change", "dtype", "probe"),
    in_turn(
        [
            ("llama", "attention_scale", BF16, "short"),
            ("llama", "key_and_value_swapped", BF16, "short"),
            ("llama", "rotary_base", F32, "short"),
            ("llama", "temperature", F32, "short"),
            ("llama", "nan_from_padding", F32, "padded"),
            ("llama", "decode_misses_newest_key", BF16, "decode"),
            ("llama", "key_gradient_dropped", F32, "backward"),
            ("llama", "weight_gradient_halved", BF16, "backward"),
            ("mixtral", "router_indices_off_by_one", F32, "short"),
            ("mixtral", "experts_swapped", BF16, "short"),
            ("port", "fused_weight_in_other_order", BF16, "short"),
            ("port", "window_too_short", F32, "long"),
            ("moe_port", "one_expert_scaled", BF16, "short"),
        ]
    ),
)
@on_the_device
def test_a_fault_in_a_language_model_is_located(place, family, change, dtype, probe):
    parts, expected = family_pair(family, dtype)
    with placed(place, parts.model, expected) as models:
        faulty = CHANGES[change].make(parts)
        names = [parts.name_of(one) for one in (faulty if isinstance(faulty, tuple) else [faulty])]
        result = lc.check_model(*models, probes=probe, max_tokens=100)
    assert not result.passed, str(result)
    assert result.module in names, str(result)


@pytest.mark.parametrize(
    ("place", "family", "change", "probe"),
    in_turn(
        [
            ("llama", "heads_permuted", "short"),
            ("llama", "channels_of_mlp_rescaled", "short"),
            ("llama", "mlp_recomputed_in_backward", "backward"),
            ("mixtral", "experts_renumbered", "short"),
            ("port", "vocabulary_padded", "short"),
        ]
    ),
)
@on_the_device
def test_a_harmless_change_passes(place, family, change, probe):
    parts, expected = family_pair(family, BF16)
    CHANGES[change].make(parts)
    with placed(place, parts.model, expected) as models:
        assert_passes(lc.check_model(*models, probes=probe))


class Gated(nn.Module):
    """Unless it `moves` the tensor that it makes, it relies on the default device."""

    def __init__(self, slope, moves):
        super().__init__()
        self.slope, self.moves = slope, moves

    def forward(self, hidden):
        ramp = torch.linspace(0.5, 1, hidden.shape[-1], dtype=hidden.dtype)
        gate = torch.sigmoid(self.slope * hidden)
        return hidden * gate * (ramp.to(hidden.device) if self.moves else ramp)


def gated(place, slope=SLOPE):
    actual, expected = plain()
    actual.body[1], expected.body[1] = Gated(slope, place != "default"), Gated(SLOPE, place != "default")
    return actual, expected


def assert_quotes_the_gate(result):
    assert_names(result, "body.1")
    file, number = result.source[0]
    with open(file) as lines:
        assert "torch.sigmoid" in lines.readlines()[number - 1], str(result)


@everywhere("actual")
@on_the_device
def test_the_faulty_line_is_named(place):
    with placed(place, *gated(place, 1.5)) as models:
        assert_quotes_the_gate(lc.check_model(*models, probes="short"))


@pytest.mark.parametrize("place", [slow("both"), slow("default")])
@on_the_device
def test_a_model_is_checked_against_itself(place):
    parts, _ = family_pair("port", BF16)
    with placed(place, parts.model) as (model,):
        assert_passes(lc.check_model(model, max_tokens=100))
        CHANGES["decode_misses_newest_key"].make(parts)
        assert_names(lc.check_model(model, probes="decode", max_tokens=100), "blocks.1.mixer")


@everywhere("default")
@on_the_device
def test_ids_may_be_on_the_device(place):
    with placed(place, *plain()) as (actual, expected):
        on_output(actual.table, lambda y: y * 1.1 if y.shape[1] == IDS.shape[1] else y)
        ids = IDS.to(CARD)
        assert_passes(lc.check_model(actual, expected, inputs=ids[:, 1:], probes=[]))
        for inputs in (ids, list(ids), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}):
            assert_names(lc.check_model(actual, expected, inputs=inputs, probes=[]), "table")


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Flatten(), nn.Linear(48, 16), nn.GELU())
        self.table, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)

    def forward(self, input_ids, attention_mask, pixel_values):
        hidden = self.table(input_ids) + self.tower(pixel_values)[:, None]
        return self.head(hidden * attention_mask[..., None])


@everywhere("actual")
@pytest.mark.parametrize("dtype", [slow(F32), BF16])
@on_the_device
def test_a_processors_output_may_be_on_the_device(place, dtype):
    torch.manual_seed(0)
    expected = Captioner()
    inputs = {"input_ids": IDS, "attention_mask": (IDS > 5).long(), "pixel_values": torch.randn(2, 3, 4, 4)}
    inputs = {name: tensor.to(CARD) for name, tensor in inputs.items()}
    with placed(place, copy.deepcopy(expected).to(getattr(torch, dtype)), expected) as models:
        assert_passes(lc.check_model(*models, inputs=inputs))
        on_output(models[0].tower[2], lambda y: y * 1.1)
        assert_names(lc.check_model(*models, inputs=inputs), "tower.2")


def normed(rows, gain, *, has_gradient=True):
    torch.rand(3, device=rows.device)  # as a kernel does that draws its dropout's seed in any case
    scale = rows.float().square().mean(-1, keepdim=True).rsqrt()
    return (rows * (scale if has_gradient else scale.detach())).to(rows.dtype) * gain


@pytest.mark.parametrize("place", ["both", slow("default")])
@pytest.mark.parametrize("dtype", [slow(F32), BF16])
@on_the_device
def test_two_functions_take_a_tuple_on_the_device(place, dtype):
    torch.manual_seed(0)
    inputs = tuple(torch.randn(shape).to(CARD, getattr(torch, dtype)) for shape in [(9, 32), (32,)])
    with placed(place):
        assert_passes(lc.check_model(partial(normed), normed, inputs=inputs))
        result = lc.check_model(partial(normed, has_gradient=False), normed, inputs=inputs)
    assert (result.passed, result.probe) == (False, "backward"), str(result)


@everywhere("both")
@on_the_device
def test_activations_may_wait_on_disk(place):
    with placed(place, *plain(BF16)) as (actual, expected):
        check = partial(lc.check_model, actual, expected, probes="backward", activation_memory=0)
        assert_passes(check())
        on_output(actual.body[1], lambda y: 2 * y - y.detach())
        assert_names(check(), "body.1")


@everywhere("default")
@pytest.mark.parametrize("room", [slow(0), 1 << 20])
@on_the_device
def test_a_trace_is_checked_elsewhere(place, room, tmp_path):
    for slope in (SLOPE, 1.5):
        actual, expected = gated(place, slope)
        on_cpu = copy.deepcopy(expected)
        with placed(place, actual, expected):
            before = bits_of(actual)
            with lc.trace(actual, tmp_path, activation_memory=room):
                actual(IDS.to(actual.head.weight.device)).square().mean().backward()
            assert bits_of(actual) == before
            results = [lc.check_model(lc.Trace.load(tmp_path), expected)]
        for result in [*results, lc.check_model(lc.Trace.load(tmp_path), on_cpu)]:
            (assert_passes if slope == SLOPE else assert_quotes_the_gate)(result)


@pytest.mark.parametrize("place", [slow("both"), slow("default")])
@on_the_device
def test_a_trace_of_generation_is_checked_on_the_cpu(place, tmp_path):
    parts, expected = family_pair("llama", BF16)

    def checked():
        with placed(place, parts.model) as (model,), lc.trace(model, tmp_path):
            ids = IDS.to(CARD)
            model.generate(ids, attention_mask=(ids > 5).long(), max_new_tokens=3, do_sample=False)
        return lc.check_model(lc.Trace.load(tmp_path), expected)

    assert_passes(checked())
    CHANGES["decode_misses_newest_key"].make(parts)
    assert_names(checked(), "model.layers.1.self_attn")


@on_the_device
def test_a_trace_under_the_devices_autocast_is_judged_in_that_dtype(tmp_path):
    actual, expected = plain()
    with lc.trace(actual.to(CARD), tmp_path), torch.autocast(CARD, torch.bfloat16):
        actual(IDS.to(CARD)).float().square().mean().backward()
    result = lc.check_model(lc.Trace.load(tmp_path), expected)
    assert_passes(result)
    assert {module.dtype for module in result.modules} == {BF16}


@on_the_device
def test_dropout_on_the_device_is_seen_in_a_trace(tmp_path):
    actual, expected = plain()
    actual.body.append(nn.Dropout(0.5))
    with lc.trace(actual.to(CARD), tmp_path):
        actual(IDS.to(CARD))
    with pytest.raises(lc.InputError, match="drew random numbers"):
        lc.check_model(lc.Trace.load(tmp_path), expected)


@everywhere("default")
@pytest.mark.parametrize("dtype", [F32, slow(BF16)])
@on_the_device
def test_convergence_is_judged(place, dtype):
    actual, expected = gated(place)
    for model in (actual, expected) if place in ("both", "default") else ():
        model.body.append(nn.Dropout(0.1))
    with placed(place, actual.to(getattr(torch, dtype)), expected) as models:
        before = [bits_of(model.eval()) for model in models]
        assert_passes(lc.check_convergence(*models, steps=2))
        assert [bits_of(model) for model in models] == before
        on_output(actual.body[1], lambda y: 2 * y - y.detach())
        result = lc.check_convergence(*models, batches=[IDS.to(CARD)] * 3, steps=2)
    assert "gradient_gap" in {gate.name for gate in result.failures}, str(result)


def faulty_pair(kind):
    if kind == "plain":
        actual, expected = gated("both", 1.2)
        return actual.bfloat16(), expected
    parts, expected = family_pair(kind, BF16)
    CHANGES["rotary_base"].make(parts)
    return parts.model, expected


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "tries"), [("plain", 6), slow("plain", 60), slow("llama", 15)])
@on_the_device
def test_running_out_of_memory_is_no_verdict_and_harms_no_model(kind, tries):
    """Forward only: torch aborts if a back end in Python raises in the thread of a backward pass."""
    check = partial(lc.check_model, probes="short")
    with placed("both", *faulty_pair(kind)) as models:
        before, verdict = list(map(bits_of, models)), str(check(*models))
        start = memory.allocations  # the first check has filled some caches
        check(*models)
        count = memory.allocations - start
        limits = [{"refusing": 1 + index * count // tries} for index in range(tries)]
        for limit in [{"spare": 0}, {"spare": 20_000}, *limits]:
            with memory.limited(**limit), pytest.raises(torch.OutOfMemoryError):
                pytest.fail(f"with {limit}: {check(*models)}", pytrace=False)
            assert list(map(bits_of, models)) == before, limit
        assert str(check(*models)) == verdict


@pytest.mark.slow
@pytest.mark.parametrize("expected_dtype", [BF16, F32])
@pytest.mark.parametrize("probe", ["short", "backward"])
@on_the_device
def test_no_float32_copy_of_all_weights_is_held(probe, expected_dtype):
    expected = tiny_model("llama", layers=16, hidden_size=256, intermediate_size=768, head_dim=32)
    size = 4 * expected.num_parameters()
    pair = cast(expected, torch.bfloat16), cast(expected, getattr(torch, expected_dtype))
    with placed("both", *pair) as models:
        gc.collect()
        memory.peak = before = memory.current
        assert_passes(lc.check_model(*models, probes=probe, activation_memory=0))
    assert memory.peak - before < size / 2, f"{(memory.peak - before) / size:.2f} float32 copies"
