"""Tensor and sequence parallelism on plain tensors, under other names, with fused and padded weights."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from .collectives import Axis, paired
from .model import HEAD, IGNORED, LENGTH, VOCABULARY, Job, Setup, attend, update

_PADDED = 72


class _Part(nn.Module):
    def __init__(self, axis: Axis, is_sequence_parallel: bool, bug: str) -> None:
        super().__init__()
        self.axis, self.is_sequence_parallel, self.bug = axis, is_sequence_parallel, bug

    def own(self, *tensors: Tensor, dim: int = 0) -> nn.Parameter:
        pieces = [one.detach().chunk(self.axis.size, dim)[self.axis.rank] for one in tensors]
        return nn.Parameter(torch.cat(pieces))

    def entered(self, x: Tensor) -> Tensor:
        axis = self.axis
        if self.is_sequence_parallel:
            return paired(
                x, axis.gather, axis.split if self.bug == "gather_only_splits" else axis.add_and_split
            )
        moves = {
            "input_gradient_not_summed": axis.keep,
            "input_gradient_off": lambda one: 1.01 * axis.add(one),
        }
        return paired(x, axis.keep, moves.get(self.bug, axis.add))

    def left(self, x: Tensor) -> Tensor:
        axis = self.axis
        if self.is_sequence_parallel:
            return paired(x, axis.split if self.bug == "sliced" else axis.add_and_split, axis.gather)
        forwards = {"not_summed": axis.keep, "averaged": lambda one: axis.add(one) / axis.size}
        forwards["rounded_sum"] = lambda one: axis.add(one.bfloat16()).to(one.dtype)
        return paired(
            x, forwards.get(self.bug, axis.add), axis.add if self.bug == "summed_twice" else axis.keep
        )


class _Columns(_Part):
    def __init__(self, parts: list[Any], *options: Any) -> None:
        super().__init__(*options)
        weights = [one.weight for one in parts]
        self.weight = self.own(torch.cat(weights)) if self.bug == "cut_in_halves" else self.own(*weights)
        self.bias = None if parts[0].bias is None else self.own(*(one.bias for one in parts))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class _Rows(_Part):
    """Its output is a partial sum, without the bias."""

    def __init__(self, linear: Any, *options: Any) -> None:
        super().__init__(*options)
        self.weight, self.bias = self.own(linear.weight, dim=1), linear.bias

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        weight = (
            paired(weight, self.axis.keep, torch.Tensor.bfloat16)
            if self.bug == "rounded_gradient"
            else weight
        )
        return F.linear(x, weight)


class _Attention(_Part):
    def __init__(self, source: Any, *options: Any) -> None:
        super().__init__(*options)
        self.linear_qkv = _Columns([source.q, source.k, source.v], *options)
        self.query_gain, self.linear_proj = source.q_norm, _Rows(source.o, *options)

    def forward(self, hidden: Tensor, rope: Tensor) -> Tensor:
        heads = self.linear_qkv(self.entered(hidden)).unflatten(-1, (-1, HEAD))
        q, k, v = heads.tensor_split([heads.shape[2] // 2, 3 * heads.shape[2] // 4], 2)
        return self.left(self.linear_proj(attend(self.query_gain(q), k, v, rope))) + self.linear_proj.bias


class _Mlp(_Part):
    def __init__(self, source: Any, *options: Any) -> None:
        super().__init__(*options)
        self.linear_fc1, self.linear_fc2 = (
            _Columns([source.gate, source.up], *options),
            _Rows(source.down, *options),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.linear_fc1(self.entered(hidden)).chunk(2, -1)
        part, bias = self.linear_fc2(F.silu(gate) * up), self.linear_fc2.bias
        if self.bug == "bias_on_each_rank":
            return self.left(part + bias)
        return (self.left(part) + bias) * (1.01 if self.bug == "output_off" else 1)


class _Block(nn.Module):
    def __init__(self, source: Any, axis: Axis, is_sequence_parallel: bool, bug: str) -> None:
        super().__init__()
        where, _, what = bug.partition(".")
        self.input_layernorm, self.pre_mlp_layernorm = source.attention_norm, source.mlp_norm
        self.self_attention = _Attention(
            source.attention, axis, is_sequence_parallel, what * (where == "attention")
        )
        self.feed_forward = _Mlp(source.mlp, axis, is_sequence_parallel, what * (where == "mlp"))

    def forward(self, hidden: Tensor, rope: Tensor) -> Tensor:
        hidden = hidden + self.self_attention(self.input_layernorm(hidden), rope)
        return hidden + self.feed_forward(self.pre_mlp_layernorm(hidden))


class _Vocabulary(_Part):
    """A table, or a head."""

    def __init__(self, weight: Tensor, *options: Any) -> None:
        super().__init__(*options)
        self.weight = self.own(F.pad(weight, (0, 0, 0, _PADDED - VOCABULARY)))
        self.start = self.axis.rank * (
            (VOCABULARY if self.bug == "unpadded_offset" else _PADDED) // self.axis.size
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return F.linear(self.entered(x), self.weight)
        is_own = (x >= self.start) & (x < self.start + len(self.weight))
        return self.left(F.embedding((x - self.start) * is_own, self.weight) * is_own[..., None])


class Gpt(nn.Module):
    def __init__(self, source: Any, axis: Axis, is_sequence_parallel: bool, bug: str) -> None:
        super().__init__()
        options = axis, is_sequence_parallel
        self.word_embeddings = _Vocabulary(source.table.weight, *options, bug * (bug == "unpadded_offset"))
        self.rope, self.final_layernorm = source.rotary, source.norm
        self.blocks = nn.ModuleList(
            _Block(one, *options, bug * (at == 1)) for at, one in enumerate(source.layers)
        )
        self.output_layer = _Vocabulary(
            source.head.weight, *options, bug.removeprefix("head.") * ("head." in bug)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        hidden, rope = self.word_embeddings(tokens), self.rope(torch.arange(LENGTH))
        for block in self.blocks:
            hidden = block(hidden, rope)
        return self.output_layer(self.final_layernorm(hidden))


def _losses(logits: Tensor, labels: Tensor, axis: Axis, bug: str) -> Tensor:
    columns = torch.arange(logits.shape[-1]) + axis.rank * logits.shape[-1]
    logits = (
        logits.float()
        if bug == "padding_in_softmax"
        else logits.float().masked_fill(columns >= VOCABULARY, -1e9)
    )
    logits = logits - axis.add(logits.detach().amax(-1, keepdim=True), dist.ReduceOp.MAX)
    is_target = columns + axis.rank * (bug == "label_offset") == labels[..., None]
    sums = torch.stack([logits.exp().sum(-1), (logits * is_target).sum(-1)])
    total, target = paired(sums, axis.add, axis.keep)
    return (total.log() - target) * (labels != IGNORED)


def megatron(setup: Setup, *, is_sequence_parallel: bool = False, groups: Any = None) -> Job:
    """`groups` are those of the data and the tensor axis."""
    data, axis, bug = groups and Axis(groups[0]), Axis(groups[1] if groups else setup.group), setup.bug
    model = Gpt(setup.model(), axis, is_sequence_parallel, bug)
    ids, labels = (one.chunk(data.size)[data.rank] if data else one for one in (setup.ids, setup.labels))
    if bug == "split_batch":
        ids, labels = ids.chunk(axis.size)[axis.rank], labels.chunk(axis.size)[axis.rank]
    ids = (ids + axis.rank) % VOCABULARY if bug == "other_batch" else ids
    weights = dict(model.named_parameters())
    replicas = [
        name
        for name in weights
        if "norm" in name or "gain" in name or name.endswith(("proj.bias", "fc2.bias"))
    ]
    partial = set(replicas if is_sequence_parallel else [name for name in replicas if "gain" in name])
    partial ^= {_WRONGLY_SUMMED[bug]} if bug in _WRONGLY_SUMMED else set()

    def step(model: nn.Module) -> Tensor:
        loss = _losses(model(ids), labels, axis, bug).sum() / (setup.labels != IGNORED).sum()
        (loss / axis.size if bug == "loss_over_world" else loss).backward()
        axis.add_gradients(weights[name] for name in sorted(partial))
        if data:
            data.add_gradients(
                one
                for name, one in weights.items()
                if (bug, name) != ("not_over_data", "blocks.0.feed_forward.linear_fc1.weight")
            )
        is_counted = not axis.rank or bug in ("replicas_in_norm", "local_norm")
        counted = [one for name, one in weights.items() if is_counted or name not in replicas]
        axis.clip(counted, weights.values(), is_local=bug == "local_norm")
        if axis.rank and bug in _NOT_UPDATED:
            weights[_NOT_UPDATED[bug]].grad = None
        update(model)
        return loss

    return model, step


_WRONGLY_SUMMED = {
    "norm_not_summed": "blocks.1.pre_mlp_layernorm.weight",
    "head_norm_not_summed": "blocks.0.self_attention.query_gain.weight",
    "replica_summed": "final_layernorm.weight",
}
_NOT_UPDATED = {
    "shard_not_updated": "blocks.1.feed_forward.linear_fc1.weight",
    "replica_not_updated": "blocks.0.self_attention.linear_proj.bias",
}
