"""Running the command line in process, and small inputs for it."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import torch

from logitcheck.cli import main
from support.model_like import peaked_logits


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return strict_json(self.out)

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
