"""A token is excused only where the dumps show that rounding sent it to other experts."""

import copy

import pytest
import torch
import transformers

import logitcheck as lc
from support.dump_runs import Run, said
from support.model_like import model_like, noise, noisy

HIDDEN, LOGITS = noise(2, 64, 96), model_like(2, 64, 200)
CHOSEN = noise(128, 8).topk(2).indices
SHARED = 120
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


def near_ties():
    """Scores whose second and third nearly tie in some tokens, and what each run chooses by them."""
    scores = noise(128, 8)
    order = scores.argsort(descending=True)
    for token in *OURS, *THEIRS, SHARED:
        scores[token, order[token, 2]] = scores[token, order[token, 1]] - 1e-3
    sides = [scores]
    for seed, tokens in enumerate(([*OURS, SHARED], [*THEIRS, SHARED])):
        sides.append(noisy(scores, 1e-4, seed + 1))
        sides[-1][tokens, order[tokens, 2]] += 2e-3
    return ("router", *sides, None), ("topk_ids", *(side.topk(2).indices for side in sides), None)


def with_a_shared_choice(error=0.0, size=0.1):
    name, expected, actual, trusted, dims = hidden(size=size)
    other = noisy(HIDDEN, 0.1, seed=5).view(128, -1)[SHARED]
    actual.view(128, -1)[SHARED], trusted.view(128, -1)[SHARED] = noisy(other, 0.003 + error, 6), other
    return name, expected, actual, trusted, dims


def test_tokens_at_a_near_tie_are_set_beside_the_noise_runs_and_counted(compared):
    result = compared(*near_ties(), with_a_shared_choice())
    assert (result.status, [bundle.excused_tokens for bundle in result.bundles]) == ("passed", [0, 0, 3])
    assert result.records()[-2]["excused_tokens"] == 3
    assert "mlp: 3 of 128 tokens went to other experts at a near tie" in result.resolution[-1]


def test_a_fault_in_a_token_that_the_noise_run_reroutes_alike_fails(compared):
    result = compared(*near_ties(), with_a_shared_choice(error=0.05))
    assert "1 of 128 tokens differ too much; the worst is [1, 56, :]" in said(result.first_divergence)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([choices(), hidden()], "dump the router's scores"),
        ([*near_ties(), hidden()], "give a --noise-path run that reroutes some too"),
        ([*near_ties(), with_a_shared_choice(size=1)], "give a --noise-path run that reroutes some too"),
    ],
)
def test_rerouted_tokens_that_nothing_vouches_for_are_a_gap(runs, tmp_path, compared, values, words):
    result = compared(*values)
    assert (result.status, words in result.unseen[0]) == ("incomplete", True)
    assert runs.compare(noise_path=tmp_path / "noise", compared_values=0.9)


@pytest.mark.parametrize(
    ("layer", "token", "size", "status"),
    [(1, 9, 0.05, "incomplete"), (1, 6, 0.05, "failed"), (1, 9, 1, "failed"), (0, 9, 0.05, "failed")],
)
def test_a_token_that_attended_to_a_rerouted_one_may_be_a_little_off(compared, layer, token, size, status):
    named = [(f"layers.0.{name}", *sides) for name, *sides in (*near_ties(), with_a_shared_choice())]
    assert compared(*named, hidden([token], f"layers.{layer}.out", size, [])).status == status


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
    assert (result.status, result.bundles[1].excused_tokens) == (
        "incomplete" if excused else "failed",
        excused,
    )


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
        with torch.no_grad(), lc.Dumper(model, tmp_path / name):
            model(ids)
    result = lc.compare_dumps(tmp_path / "reference", tmp_path / "port", noise_path=tmp_path / "trusted")
    first = result.first_divergence
    assert (result.passed, first and first.label) == (
        not drops,
        (drops and "model.layers.1.mlp.experts.output") or None,
    )
    assert max(bundle.excused_tokens for bundle in result.bundles) > 0
    alone = lc.compare_dumps(tmp_path / "reference", tmp_path / "port")
    assert alone.status == ("failed" if drops else "incomplete")
