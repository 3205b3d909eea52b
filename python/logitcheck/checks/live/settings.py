"""Hints from the settings in which two models, or two of their modules, differ."""

from collections.abc import Sequence

from torch import nn

from logitcheck.checks.live.blame import Fault
from logitcheck.checks.live.probes.landmarks import settings_of
from logitcheck.checks.live.subjects import Subjects
from logitcheck.report.text import printable, some_of
from logitcheck.runners.models.insides import owner_of

# Settings that name the model or say how to run it, rather than what it computes.
_INCIDENTAL_SETTINGS = (
    "_",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "use_cache",
    "name",
    "model_type",
)


def config_differences(subjects: Subjects) -> list[str]:
    ours, theirs = settings_of(subjects.actual.model), settings_of(subjects.expected.model)
    differences = [
        f"{name} is {printable(ours[name], 40)} in actual and {printable(value, 40)} in expected"
        for name, value in theirs.items()
        if name in ours and not name.startswith(_INCIDENTAL_SETTINGS)
        if isinstance(value, int | float | str | list | None)
        and isinstance(ours[name], int | float | str | list | None)
        if ours[name] != value
    ]
    return [f"The configs differ: {some_of(differences, 3)}."] if differences else []


def counterparts_of(fault: Fault, subjects: Subjects) -> list[str]:
    """Expected's modules that do the faulty one's work."""
    if fault.module in subjects.expected.modules or subjects.is_alone:
        return [fault.module]
    if fault.record is None or fault.point.maker.module != fault.module:
        return []
    sites = (leaf.site for leaf in fault.record.leaves)
    return [site.module if site.is_result else owner_of(site.module) for site in sites]


def setting_differences(module: str, counterparts: Sequence[str], subjects: Subjects) -> list[str]:
    """Attributes in which namesakes differ, or else the only real number that each module holds."""
    if not module or len(counterparts) != 1:
        return []
    ours = _attributes(subjects.actual.model.get_submodule(module))
    theirs = _attributes(subjects.expected.model.get_submodule(counterparts[0]))
    pairs = [(name, name) for name in ours if name in theirs and module == counterparts[0]]
    reals = [[name for name, value in side.items() if type(value) is float] for side in (ours, theirs)]
    if len(reals[0]) == len(reals[1]) == 1:
        pairs.append((reals[0][0], reals[1][0]))
    differences = [
        f"{name}={printable(ours[name], 40)} where expected's has {other}={printable(theirs[other], 40)}"
        for name, other in dict.fromkeys(pairs)
        if ours[name] != theirs[other]
    ]
    return [f"It has {some_of(differences, 3)}."] if differences else []


def _attributes(module: nn.Module) -> dict[str, object]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | None) and not name.startswith(("_", "training"))
    }
