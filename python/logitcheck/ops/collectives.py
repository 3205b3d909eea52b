"""The collectives that join a vocabulary, eagerly and in a traced graph."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

# The most columns that the operators take. It stands in for a vocabulary size that no rank knows yet.
UNKNOWN_VOCAB_SIZE = 1 << 30

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_traced(tensor: Tensor) -> bool:
    """True under Dynamo, and for the tensor subclasses with which the later stages trace."""
    return torch.compiler.is_compiling() or type(tensor) not in _PLAIN_TYPES


def is_transformed() -> bool:
    """True inside `torch.func`'s transforms, and while forward mode is on."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


class Place(NamedTuple):
    """Where this rank's columns start, and who has the others. Plain values, which a graph can hold."""

    group_name: str
    ranks: int
    offset: int

    @staticmethod
    def in_group(group: Any, offset: int) -> "Place":
        """A `group` of None is the default group."""
        ranks = dist.get_world_size(group)
        if ranks < 0:
            raise ValueError("this process is not a member of the process group")
        return Place((dist.group.WORLD if group is None else group).group_name, ranks, offset)  # type: ignore[union-attr]

    def group(self) -> Any:
        return dist.distributed_c10d._resolve_process_group(self.group_name)  # type: ignore[arg-type]

    def gather(self, local: Tensor) -> Tensor:
        """Every rank's tensor, stacked in rank order."""
        flat = local.contiguous().view(-1)
        if is_traced(local):
            traced = torch.ops._c10d_functional
            gathered = traced.wait_tensor(traced.all_gather_into_tensor(flat, self.ranks, self.group_name))
        else:
            gathered = flat.new_empty(self.ranks * flat.numel())
            # Newer versions of torch deprecate the older name.
            all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            all_gather(gathered, flat, group=self.group())
        return gathered.view(self.ranks, *local.shape)

    def reduce(self, local: Tensor, operation: str) -> Tensor:
        """The "sum" or "max" over the ranks. It may overwrite `local`, which must be contiguous."""
        if is_traced(local):
            traced = torch.ops._c10d_functional
            return traced.wait_tensor(traced.all_reduce(local, operation, self.group_name))
        dist.all_reduce(local, op=getattr(dist.ReduceOp, operation.upper()), group=self.group())
        return local

    def gather_with_vocab_size(self, words: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Gathers int64 words, and learns the vocabulary's size from the same collective.

        Where the ranks' columns leave a gap or overlap, the size is 0; on CPU that is an error.
        """
        bounds = [words.new_full((1,), self.offset), words.new_full((1,), self.offset + width)]
        gathered = self.gather(torch.cat([words.reshape(-1), *bounds]))
        starts, ends = gathered[:, -2], gathered[:, -1]
        fits = (starts[0] == 0) & (starts[1:] == ends[:-1]).all()
        if can_raise_on(fits) and not fits:
            raise ValueError(
                f"the ranks' columns must follow each other from 0, got {gathered[:, -2:].tolist()}"
            )
        return gathered[:, :-2].reshape(self.ranks, *words.shape).contiguous(), ends[-1] * fits


def device_of(group: "dist.ProcessGroup") -> str:
    """A kind of device whose tensors the group can send: the CPU if it can, which NCCL alone cannot."""
    # Not by the back end's name, which is "undefined" after a plain init_process_group().
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return "cpu" if "cpu" in kinds else kinds[0]


def outside_vocabulary(ids: Tensor, vocab_size: Tensor | int) -> Tensor:
    """Marks the ids whose results must be NaN. As with the operators, on CPU they are an error instead."""
    outside = ids >= vocab_size
    if can_raise_on(outside) and outside.any():
        raise IndexError(f"token id {int(ids.max())} is outside the vocabulary of {int(vocab_size)}")
    return outside


def can_raise_on(tensor: Tensor) -> bool:
    """Whether its values can be read without waiting for a GPU or breaking a graph."""
    return tensor.is_cpu and not is_traced(tensor) and not torch._C._are_functorch_transforms_active()
