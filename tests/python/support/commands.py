"""Running the command line in process, and small inputs for it."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import torch

from logitcheck.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)

    @property
    def words(self):
        """The report without its line breaks."""
        return " ".join(self.out.split())

    @property
    def refusal(self):
        """The one line of a run that could not compare."""
        assert (self.status, self.out) == (2, ""), self
        assert self.err.count("\n") == 1, self.err
        return self.err


def run(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main([str(argument) for argument in arguments])
    return Outcome(status, out.getvalue(), err.getvalue())


def peaked_logits(*shape, seed=0):
    return 3 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def kl_in_float64(expected, actual):
    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1)


def golden_records(lengths=(5, 20, 3), width=40):
    return [
        {
            "prompt": f"prompt {index}",
            "tokens": list(range(length)),
            "logits": peaked_logits(length, width, seed=index),
        }
        for index, length in enumerate(lengths)
    ]


def json_lines(records):
    return "".join(json.dumps(record, default=torch.Tensor.tolist) + "\n" for record in records)


def write_json_lines(path, records):
    path.write_text(json_lines(records))
    return path
