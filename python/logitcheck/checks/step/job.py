"""Running work on all ranks, so that an error on one reaches all and leaves their groups usable.

A rank that has raised never enters the next collective, in which the others would wait for ever. So the ranks
meet in torch's store before each collective, and either all enter it or none does. A send or a receive cannot
wait like that, since two ranks may both post a receive first. A rank that has stopped answers those with
zeros.
"""

import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from logitcheck.errors import InputError, described, reason
from logitcheck.runners.collectives import collectives_intercepted
from logitcheck.traces.ranks import own_rank

Outcome = TypeVar("Outcome")

# Ranks may start asynchronous collectives in different orders. They then stop meeting, after so many seconds.
_LONGEST_MEETING = 60
_OPPOSITES = {"send": "recv_", "recv_": "send"}


class _StoppedError(Exception):
    """Another rank has raised."""


class Job:
    """Every rank of the group makes one, and calls `together` as often. Without a group there is one rank."""

    def __init__(self, group: Any) -> None:
        self.rank, world = own_rank()
        self.group, self.ranks = group, [self.rank]
        if world > 1:
            if dist.get_rank(group) < 0:
                raise InputError("this process is not a member of the process group")
            self.ranks = sorted(dist.get_process_group_ranks(group or dist.group.WORLD))
            name = f"logitcheck/{hash(tuple(self.ranks))}"
            self._store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())

    def together(self, work: Callable[[], Outcome]) -> Outcome:
        """The rank that raises first raises its own error, and the others one that names it."""
        if len(self.ranks) == 1:
            return work()
        turn = self._store.add(f"turns/{self.rank}", 1)
        coordinator = _Coordinator(dist.PrefixStore(str(turn), self._store), self.rank, self.ranks)
        try:
            with (
                collectives_intercepted(coordinator.intercept),
                register_optimizer_step_pre_hook(coordinator.check),
            ):
                outcome = work()
        except BaseException as error:
            is_first = coordinator.fail(error)
            if not isinstance(error, KeyboardInterrupt | SystemExit):
                coordinator.end()
            if is_first:
                raise
            raise coordinator.failure() from None
        coordinator.end()
        if coordinator.has_failed:
            raise coordinator.failure()
        return outcome

    def shared(self, value: Outcome) -> Outcome:
        """The first rank's `value`, on every rank."""
        if len(self.ranks) == 1:
            return value
        values = [value]
        dist.broadcast_object_list(values, self.ranks[0], self.group)
        return values[0]


class _Coordinator:
    """One rank's part in one call of `Job.together`."""

    def __init__(self, store: Any, rank: int, ranks: list[int]) -> None:
        self._store, self._rank, self._ranks = store, rank, ranks
        self._counts: Counter[Any] = Counter()
        self._transfers: list[Any] = []  # one that is dropped while it is pending could never be answered
        self._meets = True

    @property
    def has_failed(self) -> bool:
        return self._store.check(["failure"])

    def check(self, *_: Any) -> None:
        if self.has_failed:
            raise _StoppedError

    def fail(self, error: BaseException) -> bool:
        is_ours = type(error) in (InputError, TypeError)
        message = (
            f"on rank {self._rank}: {reason(error)}"
            if is_ours
            else f"rank {self._rank} raised {described(error)}"
        )
        entry = f"{type(error).__name__}:{message}".encode(errors="replace")
        return self._store.compare_set("failure", "", entry) == entry

    def failure(self) -> Exception:
        kind, _, message = self._store.get("failure").decode().partition(":")
        return {"InputError": InputError, "TypeError": TypeError}.get(kind, RuntimeError)(message)

    def end(self) -> None:
        self._store.set(f"ended/{self._rank}", "")
        self._store.add("ended", 1)
        for _ in _polls():
            is_over = self._store.add("ended", 0) == len(self._ranks)
            if self.has_failed:
                self._answer_transfers()
            if is_over:
                return

    def intercept(self, name: str, group: Any, arguments: dict[str, Any], start: Callable[[], Any]) -> Any:
        members = dist.get_process_group_ranks(group)
        if name in _OPPOSITES:
            self.check()
            peer = members[arguments["dst" if name == "send" else "src"]]
            tensors = [(one.shape, one.dtype, one.device.type) for one in arguments["tensors"]]
            transfer = pickle.dumps((group.group_name, arguments["tag"], tensors))
            self._store.set(f"{name}/{self._rank}/{peer}/{self._counts[name, peer]}", transfer)
            self._counts[name, peer] += 1
            self._transfers.append(start())
            return self._transfers[-1]
        if self._meets and name != "recv_any_source_" and set(members) <= set(self._ranks):
            self._meet(name, f"{group.group_name}/{members[0]}", members)
        return start()

    def _meet(self, name: str, group: str, members: list[int]) -> None:
        """The first rank that knows whether all will come decides for all."""
        self._counts[group] += 1
        key, start, store = f"meetings/{group}/{self._counts[group]}", time.monotonic(), self._store
        if store.add(f"arrivals/{group}", 1) == self._counts[group] * len(members):
            store.compare_set(key, "", "go")
        for _ in _polls():
            if store.check([key]):
                break
            if self.has_failed:
                store.compare_set(key, "", "stop")
            elif store.add("ended", 0) and (
                gone := [one for one in members if store.check([f"ended/{one}"])]
            ):
                store.compare_set(key, "", str(gone[0]))
            elif time.monotonic() - start > _LONGEST_MEETING:
                store.compare_set(key, "", "go freely")
        decision = store.get(key).decode()
        self._meets = decision == "go"
        if not decision.startswith("go"):
            self.check()
            raise RuntimeError(
                f"it starts a collective ({name.strip('_')}) after rank {decision} has ended its step"
            )

    def _answer_transfers(self) -> None:
        for peer in self._ranks:
            for theirs, ours in _OPPOSITES.items():
                while self._store.check([key := f"{theirs}/{peer}/{self._rank}/{self._counts[ours, peer]}"]):
                    self._counts[ours, peer] += 1
                    name, tag, tensors = pickle.loads(self._store.get(key))
                    group = dist.distributed_c10d._resolve_process_group(name)
                    zeros = [
                        torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in tensors
                    ]
                    getattr(group, ours.strip("_"))(zeros, dist.get_group_rank(group, peer), tag).wait()


def _polls() -> Iterator[None]:
    for number in count():
        yield
        time.sleep(min(1e-4 * 1.3 ** min(number, 40), 0.05))
