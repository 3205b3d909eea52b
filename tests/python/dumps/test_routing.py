"""A token is excused only where the dumps show that it went to other experts, and then it is counted."""

import copy

import pytest
import torch
import transformers

import logitcheck as lc
from support.dump_runs import Run, said
from support.model_like import model_like, noise, noisy

HIDDEN, LOGITS = noise(2, 64, 96), model_like(2, 64, 200)
CHOSEN = noise(128, 8).topk(2).indices
OURS, THEIRS = [7, 70, 90], [1, 40, 100]


def rerouted(tokens):
    chosen = CHOSEN.clone()
    chosen[tokens] = (chosen[tokens] + 1) % 8
    return chosen


def moved(whole, tokens, seed, size=0.1, rounding=0.003):
    rows = noisy(whole, rounding, seed).flatten(0, 1)
    rows[tokens] = noisy(rows[tokens], size, seed + 10)
    return rows.view_as(whole)


@pytest.fixture
def compared(runs, tmp_path):
    """Each value is its name, then the baseline's, the target's and the noise run's, then its dims."""

    def compare(*values, **options):
        floor = Run(tmp_path / "noise")
        for name, *sides, dims in values:
            for run, side in zip((runs.baseline, runs.target, floor), sides, strict=True):
                run.dump(name, side, dims)
        return runs.compare(noise_path=floor.path, **options)

    return compare


def choices(ours=None):
    return "topk_ids", CHOSEN, rerouted(OURS) if ours is None else ours, rerouted(THEIRS), None


def hidden(tokens=OURS, name="mlp", size=0.1, theirs=THEIRS):
    return name, HIDDEN, moved(HIDDEN, tokens, 1, size), moved(HIDDEN, theirs, 2), "b s h"


def test_tokens_that_were_seen_to_choose_otherwise_are_excused_and_counted(compared):
    result = compared(choices(), hidden())
    assert (result.passed, [bundle.excused_tokens for bundle in result.bundles]) == (True, [0, 3])
    assert [gate.value for gate in result.gates if gate.name == "excused_tokens"] == [3]
    assert result.records()[-2]["excused_tokens"] == 3
    assert "excused: up to 3 tokens in 1 bundle" in str(result)


@pytest.mark.parametrize(
    "values",
    [
        pytest.param([hidden()], id="no indices"),
        pytest.param([choices(CHOSEN), hidden()], id="the same experts"),
        pytest.param(
            [choices(CHOSEN.index_copy(0, torch.tensor(OURS), CHOSEN[OURS].flip(1))), hidden()], id="order"
        ),
        pytest.param([choices(), hidden([*OURS, 8])], id="one other token"),
        pytest.param([hidden(), choices()], id="before the choice"),
        pytest.param([choices(), hidden(size=1)], id="further than the noise run's"),
        pytest.param([choices(), hidden(theirs=[])], id="a choice that moves nothing"),
        pytest.param([choices(), hidden(theirs=[2, 41, 101])], id="a noise run that is off elsewhere"),
        pytest.param([choices(), hidden(name="grad__param__w")], id="a weight"),
    ],
)
def test_a_wrong_token_does_not_get_past(compared, values):
    result = compared(*values)
    assert not result.passed
    assert "tokens differ too much" in said(result.first_divergence)


def test_integers_for_whole_sequences_neither_excuse_nor_hide_a_choice(compared):
    lengths = torch.tensor([64, 64])
    result = compared(
        ("lengths", lengths, lengths + 1, lengths + 1, None), hidden(name="early"), choices(), hidden()
    )
    assert [(bundle.verdict, bundle.excused_tokens) for bundle in result.bundles[1::2]] == [
        ("failed", 0),
        ("passed", 3),
    ]


def test_a_router_that_chooses_otherwise_too_often_fails_and_excuses_nothing(compared):
    many = list(range(0, 128, 4))
    result = compared(choices(rerouted(many)), hidden(many))
    assert [(bundle.verdict, bundle.excused_tokens) for bundle in result.bundles] == [("failed", 0)] * 2


@pytest.mark.parametrize(("tokens", "excused"), [(OURS, 3), ([8, 71, 91], 0)])
def test_logits_get_no_excuse_of_their_own(compared, tokens, excused):
    """These rows are near enough to pass as tokens, so only `compare` could fail them."""
    sides = moved(LOGITS, tokens, 1, 0.027), moved(LOGITS, THEIRS, 2, 0.027)
    assert len(lc.compare(sides[0], LOGITS, baseline=sides[1]).excused_rows) == 3
    result = compared(choices(), ("head", LOGITS, *sides, "b s v"))
    assert (result.passed, result.bundles[1].excused_tokens) == (bool(excused), excused)


@pytest.mark.parametrize("drops", [False, True])
def test_a_mixtral_in_bfloat16_passes_unless_it_drops_tokens(tmp_path, drops):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=256, num_hidden_layers=2, initializer_range=0.08, **sizes)
    reference, ids = transformers.MixtralForCausalLM(config).eval(), torch.randint(256, (8, 128))
    port, trusted = (copy.deepcopy(reference).bfloat16() for _ in range(2))
    trusted.set_attn_implementation("eager")
    if drops:
        last = torch.tensor([1022, 1023])
        port.model.layers[1].mlp.experts.register_forward_hook(lambda *call: call[2].index_fill(0, last, 0))
    for name, model in ("reference", reference), ("port", port), ("trusted", trusted):
        with torch.no_grad(), lc.Dumper(model, tmp_path / name, modules=r"^(?!.*experts\.)"):
            model(ids)
    result = lc.compare_dumps(tmp_path / "reference", tmp_path / "port", noise_path=tmp_path / "trusted")
    first = result.first_divergence
    assert (result.passed, first and first.label) == (
        not drops,
        (drops and "model.layers.1.mlp.experts.output") or None,
    )
    assert max(bundle.excused_tokens for bundle in result.bundles) > 0
