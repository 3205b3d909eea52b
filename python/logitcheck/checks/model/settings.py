"""Hints from the settings in which two models, or two of their modules, differ."""

from logitcheck.report.text import printable, some_of
from logitcheck.traces.facts import Facts

# Settings that name the model or say how to run it, rather than what it computes.
_INCIDENTAL_SETTINGS = ("dtype", "torch_dtype", "transformers_version", "use_cache", "name", "model_type")


def config_differences(actual: Facts, expected: Facts) -> list[str]:
    ours = actual.settings
    differences = [
        f"{name} is {printable(ours[name], 40)} in actual and {printable(value, 40)} in expected"
        for name, value in expected.settings.items()
        if ours.get(name, value) != value and not name.startswith(_INCIDENTAL_SETTINGS)
    ]
    return [f"The configs differ: {some_of(differences, 3)}."] if differences else []


def setting_differences(ours: dict[str, object], theirs: dict[str, object]) -> list[str]:
    """Attributes of one name in which two modules differ, or else the only real number that each holds."""
    pairs = [(name, name) for name in ours if name in theirs]
    reals = [[name for name, value in side.items() if type(value) is float] for side in (ours, theirs)]
    if len(reals[0]) == len(reals[1]) == 1:
        pairs.append((reals[0][0], reals[1][0]))
    differences = [
        f"{name}={printable(ours[name], 40)} where expected's has {other}={printable(theirs[other], 40)}"
        for name, other in dict.fromkeys(pairs)
        if ours[name] != theirs[other]
    ]
    return [f"It has {some_of(differences, 3)}."] if differences else []
