"""Jobs of transformers' own making, on two ranks. It prints each one's result as a line of JSON."""

import json
import os
import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

import logitcheck as lc

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 16, "num_hidden_layers": 2, "vocab_size": 120}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def saved(folder, kind, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | settings))
    if not dist.get_rank():
        model.save_pretrained(folder)
    dist.barrier()
    return partial(AutoModelForCausalLM.from_pretrained, folder)


def examples():
    generator = torch.Generator().manual_seed(0)
    texts = [
        torch.randint(3, 120, (length,), generator=generator) for length in (20, 9, 14, 7, 17, 20, 11, 6)
    ]
    return [{"input_ids": ids} for ids in texts]


def collated(rows):
    pad = partial(torch.nn.utils.rnn.pad_sequence, [row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": pad(), "attention_mask": (pad() > 0).long(), "labels": pad(padding_value=-100)}


def whole_step(model):
    loss = model.train()(**collated(examples())).loss
    loss.backward()
    torch.optim.AdamW(model.parameters(), 1e-3, foreach=False).step()
    return loss


def parallel(folder, kind, dtype, bug=None, settings=None, **sizes):
    load = partial(saved(folder, kind, **settings or {}), dtype=dtype)
    model = load(distributed_config=DistributedConfig(**sizes or {"tp_size": 2}))
    if bug:
        model.get_submodule(bug)._forward_pre_hooks.clear()  # the one that has its gradient summed
    return lc.check_step(model, load(), whole_step)


def trainer(folder, dtype, *, counts_tokens=True, **options):
    load = partial(saved(folder, "llama"), dtype=dtype)
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        max_grad_norm=0.5,
        average_tokens_across_devices=counts_tokens,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )

    def step(model):
        return Trainer(model, arguments, collated, examples()).train().training_loss

    def one_device_step(model):
        loss = model.train()(**collated(examples())).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0).step()
        return loss

    return lc.check_step(load(), load(), step, one_device_step)


JOBS = {
    **{
        f"{kind} {name}": partial(parallel, kind=kind, dtype=getattr(torch, name))
        for kind in ("llama", "qwen3")
        for name in ("float32", "bfloat16")
    },
    "tied llama": partial(
        parallel, kind="llama", dtype=torch.float32, settings={"tie_word_embeddings": True}
    ),
    "qwen3 experts": partial(parallel, kind="qwen3_moe", dtype=torch.bfloat16, settings=EXPERTS),
    "qwen3 expert parallel": partial(
        parallel, kind="qwen3_moe", dtype=torch.float32, settings=EXPERTS, tp_size=2, ep_size=2
    ),
    "qwen3 without a hook": partial(
        parallel, kind="qwen3", dtype=torch.bfloat16, bug="model.layers.1.self_attn.k_norm"
    ),
    "trainer float32": partial(trainer, dtype=torch.float32),
    "trainer bfloat16": partial(trainer, dtype=torch.bfloat16),
    "trainer autocast": partial(trainer, dtype=torch.float32, bf16=True, gradient_checkpointing=True),
    "trainer by rank": partial(trainer, dtype=torch.float32, counts_tokens=False),
}


def run(rank, folder, names):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    transformers.logging.disable_progress_bar()
    for name in names:
        result = JOBS[name](f"{folder}/{name}")
        if rank:
            print(json.dumps({"job": name, "report": str(result), **result.to_dict()}), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run, (folder, sys.argv[1:] or list(JOBS)), 2, start_method="fork"
        )
