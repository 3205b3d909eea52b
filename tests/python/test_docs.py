"""The manual's code runs, its command lines parse, and its links lead somewhere."""

import copy
import inspect
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import logitcheck as lc
from logitcheck.cli import _build_parser, _with_dashes
from support import replies
from support.model_like import model_like, noisy
from support.stand_ins import serving

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
VOCABULARY = 300


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(*languages):
    chosen = [page for page in PAGES if any(blocks(page, language) for language in languages)]
    if "python" in languages:
        chosen.remove(ROOT / "docs/tutorial.md")  # test_tutorial.py runs it on the real model
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


class TinyModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding.from_pretrained(model_like(VOCABULARY, VOCABULARY))

    def forward(self, ids):
        return SimpleNamespace(logits=self.embedding(ids))

    def apply(self, params, ids):  # as Flax has it
        return self(torch.as_tensor(ids)).logits


class Tokenizer:
    def __len__(self):
        return VOCABULARY - 4

    def encode(self, text):
        return list(text.encode()[:40])

    def decode(self, token):
        return str(token)


def names_that_the_pages_take_as_given():
    torch.manual_seed(0)
    ids = torch.randint(VOCABULARY - 4, (2, 24))
    reference = TinyModel()
    logits = reference(ids).logits
    logprobs = lc.logprobs(logits, ids)
    wide = model_like(2, 24, 151936)
    return {
        **dict.fromkeys(("ids", "input_ids", "labels", "targets", "next_tokens"), ids),
        **dict.fromkeys(("attention_mask", "response_mask", "advantages"), torch.ones(2, 24)),
        **dict.fromkeys(("logits", "other_logits", "decode_logits", "reference_logits"), logits),
        "reference_fp32": logits,
        "reference_bf16": logits.bfloat16(),
        "port_bf16": logits.bfloat16(),
        **dict.fromkeys(("tp_group", "data_parallel_group"), dist.group.WORLD),
        "lc": lc,
        "torch": torch,
        "np": np,
        "jnp": torch,
        "params": None,
        "reference": reference,
        "port": copy.deepcopy(reference),
        "model": reference,
        "local_logits": wide,
        "local_reference": noisy(wide, 0.01),
        "tokenizer": Tokenizer(),
        "hidden": torch.randn(2, 24, 4),
        "lm_head": torch.nn.Linear(4, VOCABULARY),
        "kept_ids": ids[..., None],
        "trainer_logprobs": logprobs,
        "rollout_logprobs": noisy(logprobs, 0.01),
        "micro_batches": [0, 1],
        "logger": SimpleNamespace(log=print),
        "config": SimpleNamespace(max_target_length=32),
        "run_model": lambda padded: reference(torch.as_tensor(padded)[None]).logits,
    }


@pytest.fixture
def served():
    model, tokens = TinyModel(), replies.TOKENS

    def forward(ids):
        return model(torch.tensor(ids)).logits

    with serving("sglang", forward) as stand_in:
        response = replies.sglang(replies.Run(tokens, 0, 20, forward))
        yield {
            "url": stand_in.url,
            "server": lc.Server(stand_in.url),
            "token_ids": tokens,
            "response": response,
        }


@pages_with("python")
@pytest.mark.usefixtures("one_rank")
def test_the_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    given = names_that_the_pages_take_as_given()
    if page.name == "servers.md":
        given |= request.getfixturevalue("served")
    for code in blocks(page, "python"):
        names = dict(given)
        exec(compile(code, page.name, "exec"), names)
        for name in re.findall(r"^def (\w+)", code, re.MULTILINE):
            if name == "forward":
                assert names[name]([1, 2, 3]).shape[-2:] == (3, VOCABULARY)
            elif "logit_golden" in inspect.signature(names[name]).parameters:
                golden = request.getfixturevalue("logit_golden")
                monkeypatch.setattr(golden, "_folder", tmp_path)
                monkeypatch.setattr(golden, "_update", True)
                names[name](golden)
            else:
                names[name]()


@pages_with("sh", "console")
def test_the_command_lines_parse(page):
    text = "".join(blocks(page, "sh") + blocks(page, "console"))
    for line in re.findall(r"^(?:\$ )?logitcheck (.*)", text, re.MULTILINE):
        assert _build_parser().parse_args(_with_dashes(shlex.split(line, comments=True))).run
    for target in re.findall(r"^make ([\w-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
