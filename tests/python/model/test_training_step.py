"""Faults that show only in training: the mode, the loss, checkpointing, dropout and fresh weights."""

import copy

import pytest
import torch
from benchmarks.models.families import on_output, wrap
from benchmarks.models.mutants import Renamed
from benchmarks.models.tiny import cast, tiny_model
from torch import nn
from torch.nn.functional import cross_entropy, dropout
from torch.utils.checkpoint import checkpoint

import logitcheck as lc
from support.live_models import plain_pair
from support.slow import mostly_slow, mostly_slow_rows


def in_training(actual, expected, **options):
    return lc.check_model(actual, expected, probes="training", **options)


def converging(actual, expected):
    return lc.check_convergence(actual, expected, steps=1)


BOTH_CHECKS = pytest.mark.parametrize(
    "check", [in_training, pytest.param(converging, marks=pytest.mark.slow)]
)


@BOTH_CHECKS
def test_a_path_that_is_taken_only_in_training(check):
    actual, expected = (model.eval() for model in plain_pair(torch.bfloat16))
    on_output(actual.body[1], lambda y: y * 1.01 if actual.training else y)
    assert check(actual, expected).module == "body.1"
    assert not actual.training


def each_token(logits, labels):
    return cross_entropy(logits[:, :-1].mT.float(), labels[:, 1:], reduction="none")


def deaf_to_its_gradient(logits, labels):
    loss = each_token(logits, labels).sum() / (labels[:, 1:] >= 0).sum()
    loss.register_hook(torch.ones_like) if loss.requires_grad else None
    return loss.clone()


LOSSES = [
    lambda x, y: each_token(x, y).mean(),
    lambda x, y: (each_token(x, y).sum(1) / (y[:, 1:] >= 0).sum(1)).mean(),
    lambda x, y: each_token(x, y.clamp(min=0)).mean(),
    deaf_to_its_gradient,
]


@BOTH_CHECKS
@pytest.mark.parametrize("loss", mostly_slow(LOSSES, one_in=3))
def test_a_wrong_loss(check, loss):
    expected = tiny_model("llama")
    actual = cast(expected, torch.bfloat16)
    actual.loss_function = lambda logits, labels, **_: loss(logits, labels)
    result = check(actual, expected)
    assert (result.status, result.module) == ("failed", "")
    assert loss is deaf_to_its_gradient or "computes a wrong loss" in " ".join(str(result).split())


@pytest.mark.slow
def test_a_loss_that_loses_the_prompts_mask():
    expected = tiny_model("llama")
    actual = copy.deepcopy(expected)

    def relabelled(forward, input_ids, labels=None, attention_mask=None, **others):
        labels = None if labels is None else input_ids.masked_fill(attention_mask == 0, -100)
        return forward(input_ids, labels=labels, attention_mask=attention_mask, **others)

    wrap(actual, relabelled)
    assert "computes a wrong loss" in in_training(actual, expected).headline


@pytest.mark.parametrize(
    ("balance", "words"),
    mostly_slow_rows(
        [
            (lambda plain, *given: 0 * plain(*given), "computes a wrong aux_loss"),
            (lambda plain, *given: plain(*given[:3]), "computes a wrong aux_loss"),
            (lambda plain, *given: plain(*given).detach(), "has a loss that gives router_logits"),
        ],
        3,
    ),
)
def test_a_wrong_balancing_loss(balance, words, monkeypatch):
    from transformers.models.mixtral import modeling_mixtral as source

    expected = tiny_model("mixtral", output_router_logits=True)
    actual, plain = copy.deepcopy(expected), source.load_balancing_loss_func

    def with_its_own_balance(forward, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(source, "load_balancing_loss_func", lambda *given: balance(plain, *given))
            return forward(*args, **kwargs)

    result = in_training(wrap(actual, with_its_own_balance), expected)
    assert (result.module, words in result.headline) == ("", True), str(result)


class Sharing(nn.Module):
    """Its second block reads what the first has left in a dict."""

    def __init__(self):
        super().__init__()
        self.blocks, self.reentrant = nn.ModuleList([Block(True), Block(False)]), None

    def forward(self, hidden):
        shared = {}
        for block in self.blocks:
            is_plain = self.reentrant is None or not self.training
            hidden = (
                block(hidden, shared)
                if is_plain
                else checkpoint(block, hidden, shared, use_reentrant=self.reentrant)
            )
        return hidden


class Block(nn.Module):
    def __init__(self, has_keys):
        super().__init__()
        self.query, self.key = nn.Linear(16, 16), nn.Linear(16, 16) if has_keys else None

    def forward(self, hidden, shared):
        if self.key:
            shared["keys"] = self.key(hidden)
        return hidden + self.query(hidden) * shared["keys"].tanh()


def test_shared_keys_lose_their_gradient_under_reentrant_checkpointing():
    _, expected = plain_pair()
    expected.body = Sharing()
    actual = copy.deepcopy(expected)
    actual.body.reentrant = False
    assert in_training(actual, expected)
    actual.body.reentrant = True
    result = in_training(actual, expected)
    assert result.module.startswith("body"), str(result)


@pytest.mark.parametrize("preserves", [True, False])
def test_checkpointing_must_draw_the_same_dropout_again(preserves):
    expected = tiny_model("llama", attention_dropout=0.1)
    actual = copy.deepcopy(expected)
    actual.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": preserves})
    assert in_training(actual, expected).status == ("passed" if preserves else "failed")


@pytest.mark.slow
@BOTH_CHECKS
@pytest.mark.parametrize("draws_otherwise", [False, True])
@pytest.mark.parametrize("rate", [0.1, *mostly_slow([0.0, 0.2], one_in=2)])
def test_attention_dropout_is_compared_whatever_is_drawn(check, draws_otherwise, rate):
    expected = tiny_model("llama", attention_dropout=0.1)
    actual = cast(expected, torch.bfloat16, "sdpa")
    actual.model.layers[1].self_attn.attention_dropout = rate
    if draws_otherwise:
        on_output(actual.model.embed_tokens, lambda y: [torch.rand(3), y][1])
    result = check(actual, expected)
    assert result.module == (None if rate == 0.1 else "model.layers.1.self_attn"), str(result)
    assert result.passed == (rate == 0.1)


def test_other_random_numbers_hide_no_fault_in_a_module_that_draws_none():
    _, expected = plain_pair()
    expected.body.insert(1, nn.Dropout(0.3))
    actual = copy.deepcopy(expected)
    wrap(actual.body[1], lambda _, hidden: dropout(hidden.flip(0), 0.3, actual.training).flip(0))
    result = in_training(Renamed(actual), expected)
    assert result.passed, str(result)
    assert "judged by its mean and spread" in " ".join(result.resolution)
    on_output(actual.body[3], lambda y: y * 1.001 if actual.training else y)
    assert in_training(Renamed(actual), expected).module == "inner.body.3"


def test_dropout_that_actual_lacks_is_pointed_out():
    actual, expected = plain_pair()
    on_output(expected.body, lambda y: dropout(y, 0.1, expected.training))
    result = lc.check_model(actual, expected)
    assert (result.module, result.probe) == ("body", "training")
    assert "only expected draws random numbers" in result.headline
    assert lc.check_model(actual, expected, skip="training")


class Adapted(nn.Module):
    def __init__(self, base, share=1.0):
        super().__init__()
        self.base, self.share = base, share
        self.down, self.up = (
            nn.Parameter(torch.linspace(-1, 1, 64).view(4, 16).sin()),
            nn.Parameter(torch.zeros(32, 4)),
        )

    def forward(self, hidden):
        down = self.share * self.down + (1 - self.share) * self.down.detach()
        return self.base(hidden) + hidden @ down.T @ self.up.T


@pytest.mark.parametrize(("share", "module"), [(1.0, None), (0.5, "body.0")])
def test_an_adapter_of_zeros_hides_no_gradient(share, module):
    actual, expected = plain_pair()
    actual.body[0], expected.body[0] = Adapted(actual.body[0], share), Adapted(expected.body[0])
    result = lc.check_model(actual, expected)
    assert (result.passed, result.module) == (module is None, module)
    assert not actual.body[0].up.any()


def test_a_gain_of_ones_hides_no_backward_pass_that_forgets_it():
    def forgetful(_, hidden):
        norm, normed = actual.body[3], nn.functional.layer_norm(hidden, (16,))
        return normed.detach() * norm.weight + norm.bias + (normed - normed.detach())

    actual, expected = plain_pair()
    wrap(actual.body[3], forgetful)
    assert lc.check_model(actual, expected, probes="backward")
    assert in_training(actual, expected).module == "body.3"


def test_a_gain_of_ones_that_is_never_applied_fails_under_another_name():
    actual, expected = plain_pair()
    norm = actual.body[3]
    norm.scale, norm.weight = norm.weight, None
    assert lc.check_model(actual, expected).module == "body.3"


class OwnDropout(nn.Dropout):
    """It draws other masks than torch's."""

    def __init__(self, forward_scale=1.0, backward_scale=1.0, redraws=False):
        super().__init__(0.2)
        self.scales, self.redraws = (forward_scale, backward_scale), redraws

    def forward(self, hidden):
        if not self.training:
            return hidden
        kept, again = ((torch.rand(hidden.shape) > self.p) / (1 - self.p) for _ in range(2))
        through = (hidden - hidden.detach()) * (again if self.redraws else kept) * self.scales[1]
        return hidden.detach() * kept * self.scales[0] + through


@pytest.mark.parametrize(
    ("options", "kind"),
    mostly_slow_rows(
        [
            ({"backward_scale": 1.5}, "bias"),
            ({"forward_scale": 0.8}, "bias"),
            ({"redraws": True}, "mask"),
            ({}, None),
        ],
        3,
    ),
)
def test_a_dropout_of_other_masks_must_have_the_right_mean_and_gradient(options, kind):
    _, expected = plain_pair()
    expected.body.insert(1, nn.Dropout(0.2))
    actual = copy.deepcopy(expected)
    actual.body[1] = OwnDropout(**options)
    result = in_training(actual, expected)
    assert (result.passed, result.module) == (not kind, kind and "body.1"), str(result)
    assert [cause.kind for cause in result.causes] == [kind] * bool(kind)


def test_equal_masks_show_a_small_fault():
    _, expected = plain_pair()
    expected.body.insert(1, nn.Dropout(0.2))
    actual = copy.deepcopy(expected)
    on_output(actual.body[1], lambda y: y * 0.99 if actual.training else y)
    assert in_training(actual, expected).module == "body.1"


class WithLoss(nn.Module):
    def __init__(self, inner, factor):
        super().__init__()
        self.inner, self.factor = inner, factor

    def forward(self, ids, targets=None):
        logits = self.inner(ids)
        return logits, None if targets is None else self.factor * cross_entropy(logits.mT, targets)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_loss_from_targets_that_follows_the_logits(factor):
    actual, expected = plain_pair()
    result = in_training(WithLoss(actual, factor), WithLoss(expected, 1))
    assert [fault.module for fault in result.faults] == [""] * (factor != 1)


def test_the_loss_of_a_classifier():
    import transformers

    config = tiny_model("llama", pad_token_id=0).config
    expected = transformers.LlamaForSequenceClassification(config)
    actual = copy.deepcopy(expected)
    assert in_training(actual, expected)
    actual.loss_function = lambda **given: 2 * expected.loss_function(**given)
    assert "computes a wrong loss" in in_training(actual, expected).headline


def test_nan_under_only_some_masks_fails():
    _, expected = plain_pair()
    expected.body.insert(1, nn.Dropout(0.2))
    actual = copy.deepcopy(expected)
    actual.body[1] = OwnDropout()
    on_output(actual.body[1], lambda y: y * torch.nan if torch.initial_seed() == 5 else y)
    assert not in_training(actual, expected).passed
