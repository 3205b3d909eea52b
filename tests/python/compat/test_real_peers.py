"""The adapters beside the real TRL, verl and Liger. `.ci/run` installs them, and then requires them.

Only signatures are compared where the original needs a GPU (Liger) or Megatron's cross entropy.
"""

import inspect
import os
from functools import reduce
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from logitcheck.compat import liger, trl, verl
from support import truth
from support.objective import exact_head, trainable, weighted_sum

pytestmark = pytest.mark.usefixtures("one_rank")

V = 90
LOGITS, TEACHER = truth.model_like(2, 2, 5, V)
IDS, LISTS = truth.random_ids(V, 2, 5), truth.random_ids(V, 2, 5, 3)
MASK = torch.tensor([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]])

HOMES = {
    trl.generalized_jsd_loss: "trl.experimental.gkd:GKDTrainer",
    verl.FusedLinearForPPO: "verl.utils.experimental.torch_functional",
    verl.kl_penalty: "verl.trainer.ppo.core_algos",
    verl.compute_forward_kl_topk: "verl.trainer.distillation.fsdp.losses",
    verl.vocab_parallel_entropy: "verl.utils.megatron.tensor_parallel",
    verl.vocab_parallel_entropy_with_chunking: "verl.utils.megatron.tensor_parallel",
    verl.vocab_parallel_log_probs_from_logits: "verl.utils.megatron.tensor_parallel",
    liger.LigerFusedLinearJSD: "liger_kernel.transformers.fused_linear_jsd",
}
USUAL_HOMES = {trl.__name__: "trl.trainer.utils", verl.__name__: "verl.utils.torch_functional"}
ADAPTERS = [getattr(peer, name) for peer in (trl, verl) for name in peer.__all__] + [
    liger.LigerFusedLinearJSD
]


def original(adapter):
    module, *owners = (HOMES.get(adapter) or USUAL_HOMES[adapter.__module__]).split(":")
    if not os.environ.get("LOGITCHECK_REQUIRE_PEERS"):
        pytest.importorskip(module.partition(".")[0])
    return reduce(getattr, [*owners, adapter.__name__], import_module(module))


def assert_alike(adapter, call, *tensors):
    """`call(function, *tensors)` gives the same dtypes, values and gradients with ours and theirs."""
    outcomes = []
    for function in (adapter, original(adapter)):
        leaves = [trainable(each, "cpu") for each in tensors]
        results = call(function, *(leaf.clone() for leaf in leaves))
        results = results if isinstance(results, tuple | dict) else (results,)
        values = results.values() if isinstance(results, dict) else results
        sum(weighted_sum(each) for each in values if each.requires_grad).backward()
        outcomes.append((results, [each.requires_grad for each in values], [leaf.grad for leaf in leaves]))
    torch.testing.assert_close(*outcomes, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda each: f"{each.__module__[18:]}.{each.__name__}")
def test_signatures(adapter):
    def parameters(value):
        functions = (value.__init__, value.forward) if inspect.isclass(value) else (value,)
        return [
            [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()] for f in functions
        ]

    assert parameters(adapter) == parameters(original(adapter))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
class TestValuesAndGradients:
    @pytest.mark.parametrize(
        ("adapter", "arguments"),
        [
            (trl.entropy_from_logits, ()),
            (trl.selective_log_softmax, (LISTS,)),
            (trl.selective_log_softmax, (IDS, 0.7, MASK)),
            (trl.selective_log_softmax_and_entropy, (IDS, False)),
            (trl.selective_log_softmax_and_entropy, (IDS, True, 1.3, MASK.bool())),
            (verl.entropy_from_logits, ()),
            (verl.calculate_sum_pi_squared_from_logits, ()),
            (verl.logprobs_from_logits, (IDS,)),
            (verl.logprobs_from_logits_v2, (IDS,)),
            (verl.vocab_parallel_entropy, ()),
            (verl.vocab_parallel_entropy_with_chunking, ()),  # verl's backward fails on several chunks
        ],
    )
    def test_of_logits(self, dtype, adapter, arguments):
        with torch.compiler.set_stance("force_eager"):
            assert_alike(adapter, lambda function, x: function(x, *arguments), LOGITS.to(dtype))

    def test_chunked_entropy(self, dtype):
        assert_alike(verl.entropy_from_logits_with_chunking, lambda f, x: f(x, 2), LOGITS[0].to(dtype))

    @pytest.mark.parametrize("labels", [None, IDS.where(MASK > 0, -100)], ids=["all", "labelled"])
    @pytest.mark.parametrize(
        "options",
        [
            *({"beta": beta, "temperature": 0.9} for beta in (0, 0.2, 1)),
            *({"reduction": name} for name in ("sum", "mean", "none")),
            {"num_items_in_batch": torch.tensor(17), "reduction": "none"},
        ],
        ids=str,
    )
    def test_generalized_jsd(self, dtype, labels, options):
        sides = LOGITS.to(dtype), TEACHER.to(dtype)
        assert_alike(trl.generalized_jsd_loss, lambda f, *both: f(*both, labels, **options), *sides)

    def test_fused_linear_for_ppo(self, dtype):
        assert_alike(
            verl.FusedLinearForPPO, lambda f, *head: f(3)(*head, IDS, 0.8), *exact_head((2, 5), V, dtype)[:2]
        )

    @pytest.mark.parametrize("name", ["kl", "k1", "k1+", "abs", "mse", "k2", "low_var_kl", "k3", "k3+"])
    def test_kl_penalty(self, dtype, name):
        sides = torch.tensor([[-0.1, -2, -30, -1, -4], [-0.3, -2.1, -1, -30, -1]], dtype=dtype)
        assert_alike(verl.kl_penalty, lambda function, *both: function(*both, name), *sides)

    @pytest.mark.parametrize("least", [None, -4.0])
    def test_forward_kl_topk(self, dtype, least):
        top = (LOGITS + TEACHER).to(dtype).log_softmax(-1).topk(6)
        teacher = [torch.nested.as_nested_tensor(list(each), layout=torch.jagged) for each in top]
        config = SimpleNamespace(distillation_loss=SimpleNamespace(log_prob_min_clamp=least))
        student = LOGITS.to(dtype).view(1, 10, V)
        assert_alike(verl.compute_forward_kl_topk, lambda f, x: f(x, *teacher, config, "thd"), student)
