import pytest
import torch
import torch.distributed as dist

import logitcheck as lc
from support.model_like import kinds, model_like, noisy
from support.ranks import assert_same_on_all_ranks, collectives, on_ranks, own_part


@on_ranks(3)
def test_the_monitor_joins_ranks_in_one_collective(group, device):
    rollout = -model_like(5, 12).abs().to(device)
    trainer = noisy(rollout.cpu(), 0.1).to(device)
    whole, own = lc.MismatchMonitor(), lc.MismatchMonitor()
    whole.update(trainer, rollout)
    if dist.get_rank(group) != 1:  # which sees no tokens at all
        own.update(*(own_part(logprobs, (2, 0, 3), group, axis=0) for logprobs in (trainer, rollout)))
    with collectives() as sent:
        metrics = own.compute(group)
    assert len(sent) == 1
    assert metrics == pytest.approx(whole.compute(), rel=1e-13)
    assert_same_on_all_ranks(group, metrics)
    with pytest.raises(AssertionError, match="60 tokens"):
        own.check(group)


@pytest.mark.parametrize(
    ("named", "accelerator", "sent_from"),
    [
        (None, None, "cpu"),
        (None, "cuda", "cuda"),
        ("cuda:gloo", "cuda", "cuda"),
        ("cuda:gloo,cpu:gloo", "cuda", "cpu"),
        ("gloo", "cuda", "cpu"),
    ],
)
def test_the_monitor_sends_from_a_device_that_the_group_serves(
    named, accelerator, sent_from, tmp_path, monkeypatch
):
    """gloo stands in for NCCL, which a plain `init_process_group()` picks for CUDA tensors alone."""
    monkeypatch.setitem(dist.Backend.default_device_backend_map, "cuda", "gloo")
    with monkeypatch.context() as patch:
        for module, name in (torch.accelerator, "current_accelerator"), (torch._C, "_get_accelerator"):
            patch.setattr(module, name, lambda **_: torch.device(accelerator or "cpu"))
        dist.init_process_group(named, init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    monitor, moves = lc.MismatchMonitor(), []
    monitor.update(-torch.ones(2, 3), -torch.ones(2, 3))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: moves.append(device) or tensor)
    monkeypatch.setattr(dist, "all_gather", lambda states, state, group: states[0].copy_(state))
    try:
        assert monitor.compute(dist.group.WORLD)["token_count"] == 6
    finally:
        dist.destroy_process_group()
    assert moves == [sent_from]


@on_ranks(2)
def test_a_diagnosis_on_shards_is_that_of_whole_logits(group, device):
    widths = (100, 156)
    shard = lc.VocabShard(group, widths[dist.get_rank(group)])
    counts = []
    for positions in (8, 200):
        expected = model_like(2, positions, 256).to(device)
        sides = [expected.roll(128, -1), expected, expected.bfloat16()]
        actual, reference, baseline = (lc.Logits(own_part(x, widths, group), shard=shard) for x in sides)
        with collectives() as sent:
            result = lc.compare(actual, reference, baseline=baseline)
        counts.append(len(sent))
        assert kinds(result) == ["shard_order"]
        torch.testing.assert_close(result.kl, lc.compare(*sides[:2]).kl)
        assert_same_on_all_ranks(group, str(result))
    assert counts[0] == counts[1] <= 6
