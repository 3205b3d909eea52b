"""What is found for one bundle, under SGLang's names, as the JSON report has it."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from logitcheck.checks.dumps.read.index import DumpFile
from logitcheck.checks.dumps.read.names import GRADIENT_PREFIX, layer_in_name, shown_name
from logitcheck.checks.dumps.tensors.measure import Diff, Measurement, Stats
from logitcheck.logits.result import Comparison
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.notes import Note, Notes


def format_number(value: complex) -> str:
    """Integers whole, since their last digit matters."""
    return str(value) if isinstance(value, int) else f"{value:.7g}"


@dataclass
class DiffRecord(Diff):
    baseline_at_max: float
    target_at_max: float
    passed: bool
    diff_threshold: float | None
    predicate: str | None = None
    per_token_rel_diff: list[float] | None = None


def diff_record(found: Measurement, **verdict: Any) -> DiffRecord:
    at_max: dict[str, Any] = {"baseline_at_max": found.at_max[0], "target_at_max": found.at_max[1]}
    return DiffRecord(**vars(found.diff), **at_max, **verdict)


@dataclass(frozen=True)
class ReplicaCheck:
    side: str
    axis: str
    group_index: int
    compared_index: int
    baseline_index: int
    passed: bool
    atol: float
    diff: DiffRecord | None


@dataclass
class TensorInfo:
    shape: list[int]
    dtype: str
    stats: Stats
    sample: str | None = None


@dataclass(frozen=True)
class NoiseRecord:
    """The noise run against the baseline."""

    rel_diff: float
    typical_rel_diff: float
    equals_target: bool


@dataclass
class TensorComparison:
    """The fields of a `comparison` record."""

    baseline: TensorInfo
    target: TensorInfo
    unified_shape: list[int]
    shape_mismatch: bool = False
    diff: DiffRecord | None = None
    diff_downcast: DiffRecord | None = None
    downcast_dtype: str | None = None
    replicated_checks: list[ReplicaCheck] = field(default_factory=list)
    logits: Comparison | None = None
    noise: NoiseRecord | None = None


@dataclass(eq=False)
class BundleResult:
    """One value, put together from all the ranks and steps that hold it."""

    name: str
    tags: dict[str, str | int]
    steps: list[int]
    first_file: DumpFile = field(repr=False)
    verdict: str = "errored"
    kind: str = "comparison"
    """The type of its record. `tensors` holds the fields of a `comparison`, `fields` those of any other."""
    tensors: TensorComparison | None = field(default=None, repr=False)
    fields: dict[str, Any] = field(default_factory=dict, repr=False)
    notes: Notes = field(default_factory=Notes, repr=False)
    stage: int | None = field(default=None, repr=False)  # the target's pipeline stage, where its files say
    baseline_name: str | None = None
    paired_by: str = field(default="name", repr=False)
    compared: tuple[float, float] = field(default=(1.0, 1.0), repr=False)
    """The share of the baseline's tokens that was compared, and of the target's."""
    gates: list[Gate] = field(default_factory=list, repr=False)
    causes: list[Cause] = field(default_factory=list, repr=False)
    may_fail: bool = field(default=False, repr=False)
    undone_by: str | None = field(default=None, repr=False)  # a later value that the difference is gone from
    precision: str = field(default="float32", repr=False)  # the coarser of those that the runs computed it in
    excused_tokens: int = field(default=0, repr=False)  # left out, since they went to other experts
    is_covered: bool = field(default=False, repr=False)  # it was not compared, but a later tensor was

    @property
    def layer(self) -> int | None:
        """Its `layer_id` tag, or else the number after `layers`, `blocks` or `h` in its name."""
        tag = str(self.first_file.tags.get("layer_id", ""))
        return int(tag) if re.fullmatch(r"\d{1,6}", tag) else layer_in_name(self.name)

    @property
    def is_gradient(self) -> bool:
        return self.name.startswith(GRADIENT_PREFIX)

    @property
    def is_float(self) -> bool:
        return self.tensors is not None and "float" in self.tensors.target.dtype and self.size != 0

    @property
    def rel_diff(self) -> float | None:
        """None where no two tensors of one shape were compared."""
        return self.tensors.diff.rel_diff if self.tensors and self.tensors.diff else None

    @property
    def messages(self) -> list[str]:
        """Why it did not pass, then what was not seen or was let through."""
        notes: list[Note | Cause] = [*self.notes.errors, *self.causes, *self.notes.reservations]
        return list(dict.fromkeys(note.message for note in notes))

    @property
    def label(self) -> str:
        """For people: the name without the hooks' prefix, and the tags that add something to it."""
        name = shown_name(self.name)
        usual = {"duplicate_index": 0, "recompute_status": "disabled", "layer_id": str(layer_in_name(name))}
        tags = " ".join(f"{key}={value}" for key, value in self.tags.items() if usual.get(key) != value)
        return f"{name} [{tags}]" if tags else name

    @property
    def logits(self) -> Comparison | None:
        """The comparison of the distributions, for a tensor with a vocabulary axis."""
        return self.tensors.logits if self.tensors else None

    @property
    def size(self) -> int | None:
        return math.prod(self.tensors.unified_shape) if self.tensors else None
