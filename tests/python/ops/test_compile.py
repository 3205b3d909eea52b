"""torch.compile, opcheck, and the modes that a training step runs in."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

import logitcheck as lc
from logitcheck import ops
from logitcheck.ops import head, listed, pairs  # noqa: F401  (they register operators)
from logitcheck.ops.native import operators
from logitcheck.ops.tracing import flatten
from support import objective, truth
from support.objective import exact_head, trainable, weighted_sum

V = 300


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(head, "_SLICE_LIMITS", {"cpu": (4, 1024), "cuda": (4, 1024)})
    torch.compiler.reset()
    # Its key is Dynamo's graph, which does not change when our backward does.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


# How each kind of input is made: its tensors, its Logits, and the whole logits that it stands for.
KINDS = {
    "tensor": (lambda rows, seed: [truth.model_like(*rows, V, seed=seed)], lc.Logits, lambda x: x),
    "list": (
        lambda rows, seed: truth.model_like(*rows, V, seed=seed).split([3, 200, 90, 7], -1),
        lambda *shards, **options: lc.Logits(list(shards), **options),
        lambda *shards: torch.cat(shards, -1),
    ),
    "head": (lambda rows, seed: exact_head(rows, V, seed=seed), lc.Logits.from_hidden, linear),
}


def check_step(step, kind, rows, device):
    """`step(p, q, targets, options)` gives the objective's results from the tensors of both sides."""
    make, _, whole = KINDS[kind]
    p, q = ([trainable(tensor, device) for tensor in make(rows, seed)] for seed in (0, 1))
    true_p, true_q = ([truth.leaf(tensor) for tensor in side] for side in (p, q))
    targets = truth.random_ids(290, *rows)
    temperature = torch.linspace(0.7, 1.5, targets.numel(), device=device).view(rows).clone()
    options = {"vocab_size": 290, "scale": 0.5, "temperature": temperature}
    actual = step(p, q, targets.to(device), options)
    expected = objective.true_results(whole(*true_p), whole(*true_q), targets, **options)
    objective.assert_results(actual, expected)
    objective.loss(*actual).backward()
    objective.loss(*expected).backward()
    for tensor, leaf in zip(p + q, true_p + true_q, strict=True):
        truth.assert_gradient(tensor.grad, leaf.grad)


def step_of(kind, results=objective.results):
    build = KINDS[kind][1]
    return lambda p, q, targets, options: results(build(*p, **options), build(*q, **options), targets)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_dynamic_shapes_compile_once(device, kind):
    counter = CompileCounterWithBackend("aot_eager")
    step = compiled(step_of(kind), counter, dynamic=True)
    check_step(step, kind, (2, 6), device)
    frames = counter.frame_count
    check_step(step, kind, (5, 9), device)
    assert counter.frame_count == frames > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_logits_built_outside_recompile_only_to_become_dynamic(device, kind):
    counter = CompileCounterWithBackend("aot_eager")
    step = step_of(kind, compiled(objective.results, counter))
    for rows in (4, 6, 11):
        check_step(step, kind, (rows,), device)
    assert counter.frame_count == 2


@pytest.mark.parametrize("as_given", [float, torch.tensor])
def test_a_temperature_that_changes(as_given):
    counter, x = CompileCounterWithBackend("aot_eager"), truth.model_like(3, 20)
    step = compiled(lambda x, temperature: lc.entropy(lc.Logits(x, temperature=temperature)), counter)
    for temperature in (0.5, 0.75, 1.5):
        truth.assert_values(
            step(x, as_given(temperature)), truth.token_stats(x, temperature=temperature).entropy
        )
    assert as_given is float or counter.frame_count == 1


@pytest.mark.slow
def test_inductor_with_a_head(device):
    check_step(compiled(step_of("head"), "inductor"), "head", (2, 6), device)


def test_padding_targets(device):
    logits, targets = truth.model_like(8, 33), truth.random_ids(33, 8)
    targets[[2, 5]] = -100
    outcomes = []
    for function in (lc.logprobs, compiled(lc.logprobs)):
        x = trainable(logits, device)
        result = function(x, targets.to(device))
        result.sum().backward()
        assert not result[[2, 5]].any()
        assert not x.grad[[2, 5]].any()
        outcomes.append((result, x.grad))
    truth.assert_values(outcomes[0][0], truth.token_stats(logits, targets).logprob)
    assert all(map(truth.same_bits, *outcomes))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_other_functions_equal_eager(device, kind):
    make, build, _ = KINDS[kind]

    def step(tensors, other, ids):
        logits = build(*tensors, vocab_size=290, softcap=9.0, temperature=0.8)
        pieces = lc.log_softmax(logits, dtype=torch.bfloat16)
        differentiable = [
            *(pieces if kind == "list" else [pieces]),
            lc.entropy(logits),
            lc.logprobs(logits, ids),
            lc.topk_logprobs(logits, 3).values,
            lc.kl_divergence(logits, logits),
            lc.kl_divergence(other, logits),
        ]
        pair = ops.pair_stats(logits, other, ids[..., 0], top_k=2, rank=True)
        ranges = ops.range_logprobs(logits, [0, 7, 290])
        return differentiable, [pair.kl, *pair.p, *pair.q, pair.q_at_p_top, pair.p_at_q_top, ranges]

    other, ids = truth.model_like(6, 290, seed=1).to(device), truth.random_ids(290, 6, 4).to(device)
    outcomes = []
    for function in (step, compiled(step)):
        tensors = [trainable(tensor, device) for tensor in make((6,), 0)]
        differentiable, others = function(tensors, other, ids)
        gradients = torch.autograd.grad(sum(map(weighted_sum, differentiable)), tensors)
        outcomes.append(([*differentiable, *others], gradients))
    assert all(map(truth.same_bits, outcomes[0][0], outcomes[1][0]))
    torch.testing.assert_close(outcomes[0][1], outcomes[1][1])


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
def test_a_step_allocates_the_gradient_and_nothing_else_of_its_size(compiler):
    def step(x, targets):
        stats = lc.token_stats(lc.Logits(x, vocab_size=16000), targets)
        return stats.logprob, stats.entropy

    def gradient():
        return torch.autograd.grad(sum(values.sum() for values in function(x, targets)), x)[0]

    function = step if compiler is None else compiled(step, compiler)
    x, targets = truth.model_like(32, 16384).requires_grad_(), truth.random_ids(16000, 32)
    leaf = truth.leaf(x)
    expected = truth.token_stats(leaf, targets, vocab_size=16000)
    (expected.logprob + expected.entropy).sum().backward()
    truth.assert_gradient(gradient(), leaf.grad)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        gradient()
    allocations = [event.nbytes() for event in run.profiler.kineto_results.events()]
    assert [size for size in allocations if size > x.nbytes // 8] == [x.nbytes]


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
class TestModes:
    @pytest.mark.parametrize("kind", ["tensor", "head"])
    def test_activation_checkpointing(self, device, wrap, kind):
        step = step_of(kind)
        check_step(wrap(lambda *given: checkpoint(step, *given, use_reentrant=False)), kind, (6,), device)

    def test_autocast_changes_nothing_for_logits_that_exist(self, device, wrap):
        step = wrap(step_of("list"))
        check_step(torch.autocast(device, torch.bfloat16)(step), "list", (6,), device)

    def test_autocast_sets_the_dtype_of_a_heads_product(self, device, wrap):
        hidden, weight, _ = (tensor.to(device) for tensor in exact_head((6,), V))
        step = wrap(lambda hidden, weight: lc.entropy(lc.Logits.from_hidden(hidden, weight)))
        with torch.autocast(device, torch.bfloat16):
            entropy = step(hidden.bfloat16(), weight * (1 + 2**-10))  # a factor that bfloat16 rounds away
        truth.assert_values(entropy, truth.token_stats(linear(hidden, weight)).entropy)

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_no_graph_is_recorded(self, device, wrap, mode):
        tensors = [trainable(tensor, device) for tensor in (*exact_head((6,), V), truth.model_like(6, V))]
        targets = truth.random_ids(V, 6)
        step = wrap(lambda *given: objective.results(lc.Logits.from_hidden(*given[:3]), *given[3:]))
        with mode():
            stats, kl = step(*tensors, targets.to(device))
        assert not any(values.requires_grad for values in (*stats, kl))
        objective.assert_results(
            (stats, kl), objective.true_results(linear(*tensors[:3]), tensors[3], targets)
        )

    @pytest.mark.parametrize("function", [lc.entropy, lc.log_softmax, lambda x: lc.kl_divergence(x, 2 * x)])
    def test_a_second_derivative_is_an_error(self, wrap, function):
        def penalised_gradient():
            (gradient,) = torch.autograd.grad(wrap(function)(x).sum(), x, create_graph=True)
            (gradient.square().sum() + x.sum()).backward()

        x = truth.model_like(3, 20).requires_grad_()
        with pytest.raises(RuntimeError, match=r"second derivative|double backward|create_graph"):
            penalised_gradient()

    def test_a_temperature_changed_before_backward_is_an_error(self, wrap):
        x, temperature = truth.model_like(3, 20).requires_grad_(), torch.ones(3)
        entropy = wrap(lambda x, t: lc.entropy(lc.Logits(x, temperature=t)))(x, temperature)
        temperature.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            entropy.sum().backward()


def operator_samples(device):
    """Arguments for each operator."""
    p, q = (truth.model_like(2, 3, 40, seed=seed).to(device) for seed in (0, 1))
    ids, per_row = truth.random_ids(40, 2, 3, 1).to(device), torch.ones(2, 3, device=device)
    transform, query = (0.5, 9.0, 1.0, per_row + 1, p.amax(-1) - 20), (40, ids, 4, True)
    scan, scan_pair = (
        (p, None, *transform, 0, *query),
        (p, None, *transform, q, None, *transform, 0, *query, True),
    )
    stored, stored_pair = operators.scan(*scan, False)[0], operators.scan_pair(*scan_pair, False)[0]
    records, (pair_records, kl, *_) = operators.scan(*scan, True)[0], operators.scan_pair(*scan_pair, True)
    upstream = (per_row, per_row, ids, per_row[..., None])

    def sides(gradient):
        """A head and a list of shards."""
        tensors = [tensor.to(device) for tensor in (*exact_head((2, 3), 40), *q.split(25, -1))]
        tensors = [tensor.clone().requires_grad_(gradient) for tensor in tensors]
        return lc.Logits.from_hidden(*tensors[:3]).operand, lc.Logits(
            tensors[3:], temperature=per_row
        ).operand

    one, pair = flatten(sides(False)[:1]), flatten(sides(False))
    both, needed = (p, *transform, q, *transform, pair_records), [True, True, False, False, True]
    sums, search = operators.divergence_sums(*both, 0.3), (*transform, 0.9, False, 0, True)
    searches = operators.search_floors(stored, None, *search)[0]
    plain = operators.scan(p, None, 1.0, 0.0, 1.0, None, None, 0, 40, None, 0, False, True)[0]
    unlisted, logprobs = operators.scan_unlisted(p, *transform, 0, 40, ids), -per_row[..., None]
    teacher = lc.Logits(logprobs.clone().requires_grad_()).operand
    return {
        "scan_unlisted": (p, *transform, 0, 40, ids),
        "list_divergence": (unlisted, *transform, 40, ids, logprobs.double(), 0.0, False, True),
        "search_floors": (searches, operators.mass_histogram(p, *transform, searches), *search),
        "mass_histogram": (p, *transform, searches),
        "divergence_sums": (*both, None),
        "divergence_gradient_into": (*both, sums, per_row, 0.3, p.clone(), None),
        "pair_stats_gradient_into": (
            *both[:-1],
            0,
            pair_records,
            kl,
            per_row,
            *2 * upstream,
            p.clone(),
            None,
        ),
        "filter_floors": (*one, 9, 0.8, 0.01, "vllm"),
        "local_mass_histogram": (*one, searches),
        "local_divergence_sums": (*pair, 0.3, pair_records),
        "local_divergence_gradients": (*pair, needed, 0.3, pair_records, sums, per_row),
        "local_pair_stats_gradients": (*pair, needed, pair_records, kl, per_row, *2 * upstream),
        "local_listed_records": (*one, ids),
        "local_listed_gradients": (*one, needed[:3], plain, per_row, ids, per_row[..., None]),
        "differentiable_divergence": (*flatten(sides(True)), 0.3),
        "differentiable_pair_stats": (*flatten(sides(True)), ids, 4, True),
        "differentiable_list_divergence": (*flatten([sides(True)[0], teacher]), ids, 0.3, True, True),
        "scan": (*scan, True),
        "scan_pair": (*scan_pair, True),
        "scan_plain": (p, ids[..., 0].contiguous(), 4, False),
        "scan_ranges": (*scan, 5, True),
        "merge_ranges": (operators.scan_ranges(*scan, 5, False)[0][None], *transform, *query, 5, False),
        "compare_pair": (p, *transform, q, *transform, *query[1:], 2, 0.1),
        "merge": (stored[None], *transform, *query, False),
        "merge_pair": (stored_pair[None], *transform, *transform, *query, True, True),
        "log_softmax_into": (p, *transform, records, p.clone()),
        "stats_gradient_into": (p, *transform, 0, records, *upstream, None, p.clone()),
        "kl_gradient_into": (p, *transform, q, *transform, pair_records, kl, per_row, p.clone(), None),
        "row_sum": (p,),
        "local_records": (*pair, None, ids, 4, False, True),
        "local_picks": (*pair, [ids, ids]),
        "local_range_masses": (*one, [0, 9, 40]),
        "local_log_softmax": (*flatten(sides(False)[1:]), records, torch.bfloat16),
        "local_stats_gradients": (*one, [True, False, True], [], records, *upstream),
        "local_kl_gradients": (*pair, needed, pair_records, kl, per_row),
        "differentiable_stats": (*flatten(sides(True)[:1]), ids, 4, True),
        "differentiable_log_softmax": (*flatten(sides(True)[1:]), torch.float32),
        "differentiable_kl": flatten(sides(True)),
    }


@pytest.mark.slow
def test_opcheck(device):
    samples = operator_samples(device)
    names = torch._C._dispatch_get_all_op_names()
    registered = {name.removeprefix("logitcheck::") for name in names if name.startswith("logitcheck::")}
    assert registered - {"difference", "decode_quantized", "copy_unseen"} == set(samples)
    for name, arguments in samples.items():
        outcome = torch.library.opcheck(getattr(operators, name).default, arguments)
        assert set(outcome.values()) == {"SUCCESS"}
