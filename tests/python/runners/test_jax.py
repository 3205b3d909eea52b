"""`JaxModel` on plain functions and on Flax."""

import pytest
import torch
from benchmarks.ports.jax_bugs import EDITS
from benchmarks.ports.torch_bugs import Bug, tiny
from torch import nn

import logitcheck as lc

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.slow


def array(weight):
    return jnp.asarray(weight.detach().numpy())


@pytest.fixture
def reference():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 50)
    )
    nn.init.normal_(model[1].weight, 1, 0.2), nn.init.normal_(model[1].bias, 0, 0.2)
    return model


@pytest.mark.parametrize(("kind", "dtype"), [("llama", "bfloat16"), ("qwen3_moe", "float32")])
def test_a_scanned_port_passes_with_its_gradients(kind, dtype):
    from benchmarks.ports.jax_decoder import ported

    result = lc.check_model(lc.JaxModel(*ported(tiny(kind), dtype)), tiny(kind), probes=["short", "backward"])
    assert result.passed, result
    assert len(result.modules) > 40
    assert not any(
        "counterpart for the gradient" in line or "Judged only" in line for line in result.resolution
    )


@pytest.mark.parametrize(
    "name", ["norm_epsilon", "rotary_interleaved", "gelu_for_silu", "gate_without_gradient"]
)
def test_a_bug_gets_its_place_and_its_line(name):
    module, line = EDITS[name].applied(name)
    result = lc.check_model(
        lc.JaxModel(*module.ported(tiny(), "float32")), tiny(), probes=["short", "backward"]
    )
    assert Bug(EDITS[name].place).is_placed(result.expected_module), result
    assert result.module.startswith(EDITS[name].place[:9])
    assert line in result.source


def linen_port(reference, approximate):
    linen = pytest.importorskip("flax.linen")

    class Port(linen.Module):
        @linen.compact
        def __call__(self, ids):
            hidden = linen.LayerNorm(1e-5, use_fast_variance=False, name="norm")(
                linen.Embed(50, 32, name="table")(ids)
            )
            return linen.Dense(50, name="head")(linen.gelu(linen.Dense(64, name="up")(hidden), approximate))

    params = {"table": {"embedding": array(reference[0].weight)}}
    params["norm"] = {"scale": array(reference[1].weight), "bias": array(reference[1].bias)}
    for name, one in (("up", reference[2]), ("head", reference[4])):
        params[name] = {"kernel": array(one.weight.T), "bias": array(one.bias)}
    return lc.JaxModel(Port().bind({"params": params}))


def nnx_port(reference, approximate):
    nnx = pytest.importorskip("flax.nnx")

    class Port(nnx.Module):
        def __init__(self, rngs):
            self.table, self.norm = nnx.Embed(50, 32, rngs=rngs), nnx.LayerNorm(32, epsilon=1e-5, rngs=rngs)
            self.up, self.head = nnx.Linear(32, 64, rngs=rngs), nnx.Linear(64, 50, rngs=rngs)

        def __call__(self, ids):
            return self.head(nnx.gelu(self.up(self.norm(self.table(ids))), approximate))

    port = Port(nnx.Rngs(0))
    port.table.embedding[...] = array(reference[0].weight)
    port.norm.scale[...], port.norm.bias[...] = map(array, reference[1].parameters())
    for ours, one in ((port.up, reference[2]), (port.head, reference[4])):
        ours.kernel[...], ours.bias[...] = array(one.weight.T), array(one.bias)
    return lc.JaxModel(port)


def closure_port(reference, approximate):
    weights = {name: array(one) for name, one in reference.named_parameters()}

    def function(ids):
        hidden = jax.nn.standardize(weights["0.weight"][ids]) * weights["1.weight"] + weights["1.bias"]
        hidden = jax.nn.gelu(hidden @ weights["2.weight"].T + weights["2.bias"], approximate)
        return hidden @ weights["4.weight"].T + weights["4.bias"]

    return lc.JaxModel(jax.jit(function))


@pytest.mark.parametrize("port", [linen_port, nnx_port, closure_port])
def test_flax_modules_and_closures_are_looked_into(port, reference):
    result = lc.check_model(port(reference, False), reference, probes=["short", "backward"])
    assert result.passed, result
    assert not any("counterpart for the gradient" in line for line in result.resolution)
    assert lc.check_model(port(reference, True), reference, probes="short").expected_module == "3"


def test_a_custom_gradient_is_run_and_not_derived():
    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (x * x, x), lambda x, gradient: (x * gradient,))
    inputs = (torch.randn(8, 64),)
    assert lc.check_model(lc.JaxModel(lambda x: x * x), torch.square, inputs=inputs).passed
    assert lc.check_model(lc.JaxModel(square), torch.square, inputs=inputs).probe == "backward"


def test_a_cache_is_handed_back(reference):
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = reference[0]

        def forward(self, input_ids, cache=None):
            sums = self.table(input_ids).cumsum(1) + (0 if cache is None else cache)
            return sums, sums[:, -1:]

    def port(place, table, ids, cache=None):
        sums = table[ids].cumsum(1) + (0 if cache is None else cache)
        return sums, sums[:, place, None]

    for place, status in ((-1, "passed"), (0, "failed")):
        runner = lc.JaxModel(jax.tree_util.Partial(port, place), array(reference[0].weight))
        assert lc.check_model(runner, Summing(), probes="chunked").status == status


def test_flax_code_under_jit_is_opened(reference):
    runner = linen_port(reference, True)
    result = lc.check_model(lc.JaxModel(jax.jit(runner._function), runner._params), reference, probes="short")
    assert result.expected_module == "3"


def two_norms(bug):
    def port(params, ids):
        hidden = jax.nn.standardize(params["0.weight"][ids]) * params["1.weight"]
        joined = jnp.concatenate([params["upper"], params["lower"]])
        hidden = jax.nn.standardize(hidden @ joined.T)
        if bug == "loop":
            hidden = jax.lax.while_loop(lambda one: one.sum() > 1e9, lambda one: one / 2, hidden)
        gain = {"no gain": 1, "no gradient": jax.lax.stop_gradient(params["3.weight"])}.get(
            bug, params["3.weight"]
        )
        return (hidden * gain) @ params["4.weight"].T

    torch.manual_seed(0)
    norms = [nn.LayerNorm(32, bias=False) for _ in range(2)]
    model = nn.Sequential(
        nn.Embedding(50, 32), norms[0], nn.Linear(32, 32, False), norms[1], nn.Linear(32, 50, False)
    )
    params = {name: array(one) for name, one in model.named_parameters()}
    params["upper"], params["lower"] = jnp.split(params.pop("2.weight"), 2)
    return lc.check_model(lc.JaxModel(port, params), model, probes=["short", "backward"])


def test_fresh_gains_are_counted_and_told_apart():
    assert (result := two_norms("")).passed, result
    assert two_norms("no gain").status == "incomplete"
    result = two_norms("no gradient")
    assert (result.module, result.expected_module) == ("3", "3")


def test_what_jax_cannot_trace_or_differentiate_is_no_fault(reference):
    assert "cannot be differentiated" in two_norms("loop").gaps[0]
    with pytest.raises(lc.InputError, match="cannot be traced"):
        lc.check_model(lc.JaxModel(lambda ids: jnp.eye(50)[ids.__array__()]), reference)
