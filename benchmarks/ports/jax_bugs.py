"""Bugs in the JAX decoder, each a change to one line of its text."""

import linecache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_NORM, _ATTENTION, _MLP = "layers.0.input_layernorm", "layers.0.self_attn", "layers.0.mlp"


class Edit(NamedTuple):
    place: str
    old: str
    new: str

    def applied(self, name: str) -> tuple[ModuleType, tuple[str, int]]:
        """The changed module, and the faulty line."""
        text = Path(__file__).with_name("jax_decoder.py").read_text()
        assert text.count(self.old) == 1, self.old
        file, changed, module = f"{name}.py", text.replace(self.old, self.new), ModuleType(name)
        linecache.cache[file] = len(changed), None, changed.splitlines(keepends=True), file
        exec(compile(changed, file, "exec"), vars(module))
        return module, (file, text[: text.index(self.old)].count("\n") + 1)


EDITS = {
    "norm_epsilon": Edit(_NORM, "variance + config.rms_norm_eps", "variance + 1e-3"),
    "gain_plus_one": Edit(_NORM, "(x.dtype) * gain", "(x.dtype) * (1 + gain)"),
    "norm_over_tokens": Edit(_NORM, "wide * wide, axis=-1", "wide * wide, axis=-2"),
    "rotary_base": Edit(_ATTENTION, 'config.rope_parameters["rope_theta"] **', "5e5 **"),
    "rotary_interleaved": Edit(_ATTENTION, "x[..., :half], x[..., half:]", "x[..., ::2], x[..., 1::2]"),
    "rotary_sign": Edit(
        _ATTENTION,
        "first * cos - second * sin, second * cos + first * sin",
        "first * cos + second * sin, second * cos - first * sin",
    ),
    "keys_not_rotated": Edit(_ATTENTION, "k = rotate(k, positions, config)", "k = k + 0"),
    "heads_tiled": Edit(
        _ATTENTION, "jnp.repeat(one, q.shape[2] // one.shape[2], axis=2)", "jnp.tile(one, (1, 1, 2, 1))"
    ),
    "attention_scale": Edit(_ATTENTION, "config.head_dim**-0.5", "config.hidden_size**-0.5"),
    "sees_next_token": Edit(_ATTENTION, "scores.shape[-2:], bool))", "scores.shape[-2:], bool), 1)"),
    "padding_ignored": Edit(_ATTENTION, " & mask[:, None, None, :]", ""),
    "softmax_axis": Edit(_ATTENTION, "-1e30), axis=-1)", "-1e30), axis=-2)"),
    "heads_not_transposed": Edit(_ATTENTION, "bhqk,bkhd->bqhd", "bhqk,bkhd->bhqd"),
    "gelu_for_silu": Edit(_MLP, "inner = jax.nn.silu(gate)", "inner = jax.nn.gelu(gate)"),
    "gate_and_up_swapped": Edit(_MLP, "inner = jax.nn.silu(gate) * up", "inner = jax.nn.silu(up) * gate"),
    "gate_without_gradient": Edit(
        "layers.2.mlp",
        "inner = jax.nn.silu(gate) * up",
        "inner = jax.nn.silu(jax.lax.stop_gradient(gate)) * up",
    ),
    "variance_without_gradient": Edit(
        "norm", "rsqrt(variance + ", "rsqrt(jax.lax.stop_gradient(variance) + "
    ),
}
