"""Writing dump directories as SGLang's dumper does, and comparing them."""

from collections import Counter

import torch

import logitcheck as lc
from support.commands import run, strict_json


class Run:
    def __init__(self, path):
        self.path = path
        self._counts = Counter()
        path.mkdir(parents=True)

    def dump(self, name, value, dims=None, *, step=0, rank=0, at=None, framework="megatron", meta=(), **tags):
        """`at` places the rank: {"tp": (its rank, the size)}."""
        self._counts[rank] += 1
        tags = {"step": step, "rank": rank, "dump_index": self._counts[rank], "name": name} | tags
        info = {}
        for axis, (own, size) in (at or {}).items():
            info |= {f"{axis}_rank": own, f"{axis}_size": size}
        meta = tags | {f"{framework}_parallel_info": info} | ({"dims": dims} if dims else {}) | dict(meta)
        path = self.path / ("___".join(f"{key}={tag}" for key, tag in tags.items()) + ".pt")
        path.parent.mkdir(exist_ok=True)
        torch.save({"value": value.clone() if torch.is_tensor(value) else value, "meta": meta}, path)
        return path

    def spread(self, name, pieces, dims=None, axis="tp", **options):
        """One piece for each rank of one parallel axis."""
        return [
            self.dump(name, piece, dims, rank=rank, at={axis: (rank, len(pieces))}, **options)
            for rank, piece in enumerate(pieces)
        ]


class Runs:
    def __init__(self, path):
        self.baseline, self.target = Run(path / "baseline"), Run(path / "target")

    def both(self, name, x, y=None, dims=None, **options):
        self.baseline.dump(name, x, dims, **options)
        return self.target.dump(name, x if y is None else y, dims, **options)

    def compare(self, **options):
        return lc.compare_dumps(self.baseline.path, self.target.path, **options)

    def only(self, **options):
        """The result of the run's one bundle."""
        [bundle] = self.compare(**options).bundles
        return bundle

    def named(self, name, **options):
        [bundle] = [bundle for bundle in self.compare(**options).bundles if bundle.name == name]
        return bundle

    def command(self, *flags):
        return run("dumps", "--baseline-path", self.baseline.path, "--target-path", self.target.path, *flags)

    def records(self, *flags):
        outcome = self.command("--output-format", "json", *flags)
        return outcome.status, [strict_json(line) for line in outcome.out.splitlines()]


def zigzag(tensor, ranks, axis=0):
    chunks = tensor.chunk(2 * ranks, axis)
    return [torch.cat([chunks[rank], chunks[-1 - rank]], axis) for rank in range(ranks)]


def packed_zigzag(tensor, lengths, ranks):
    by_sequence = [zigzag(sequence, ranks) for sequence in tensor.split(lengths)]
    return [torch.cat(pieces) for pieces in zip(*by_sequence, strict=True)]


def rel_diff(x, y):
    x, y = x.double(), y.double()
    return ((x - y).square().sum() / (x.square() + y.square()).sum()).item()


def said(bundle):
    return " ".join(bundle.messages)


def is_exact(bundle):
    """It passed, with every element compared and equal."""
    return (bundle.verdict, bundle.rel_diff, bundle.messages) == ("passed", 0, [])
