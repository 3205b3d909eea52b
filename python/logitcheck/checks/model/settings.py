"""The settings in which two models, or two of their modules, differ."""

import re
from collections.abc import Mapping

from logitcheck.report.text import printable, some_of
from logitcheck.traces.facts import Facts

# Settings that name the model or say how to run it, rather than what it computes.
_INCIDENTAL_SETTINGS = (
    "dtype",
    "torch_dtype",
    "transformers_version",
    "use_cache",
    "name",
    "model_type",
    "packs_",
)
# Settings that the forward pass does not read, that pick a kernel, or whose effect a probe would show.
_NO_HIDDEN_EFFECT = re.compile(
    r"^(\d+|LABEL_\d+|architectures|output_.*|return_dict.*|init\w*|vocab_size|tie_\w+|pretraining_tp)$"
    r"|^(max_length|min_length|do_sample|temperature|top_p|num_beams|\w*_penalty)$"
    r"|token_id|drop|checkpointing|implementation|kernel|fused|flash"
)


def config_differences(actual: Facts, expected: Facts) -> list[str]:
    differences = list(_differences(actual, expected).values())
    return [f"The configs differ: {some_of(differences, 3)}."] if differences else []


def hidden_config_differences(actual: Facts, expected: Facts) -> dict[str, str]:
    """Those between configs of one type that may matter on rare inputs only, as a clip does. By setting."""
    kind = expected.settings.get("model_type")
    if actual.settings.get("model_type", kind) != kind:  # a runner without a type gives expected's names
        return {}
    found = _differences(actual, expected)
    return {
        name: f"The config's {words}" for name, words in found.items() if not _NO_HIDDEN_EFFECT.search(name)
    }


def hidden_attribute_differences(
    actual: Facts, expected: Facts, namesakes: Mapping[str, str]
) -> dict[str, str]:
    """The floats in which two modules of one class differ, such as a norm's momentum. By attribute."""
    found: dict[str, str] = {}
    for module, ours in actual.modules.items():
        other = namesakes.get(module)
        if other is None or actual.classes.get(module) != expected.classes.get(other):
            continue
        for name, value in expected.modules[other].items():
            is_real = (
                float in (type(value), type(ours.get(name)))
                and name != "p"
                and not _NO_HIDDEN_EFFECT.search(name)
            )
            if is_real and ours.get(name, value) != value:
                words = f"{printable(module)} has {printable(name)}={printable(ours[name], 40)}"
                found.setdefault(name, f"{words} where expected's has {printable(value, 40)}")
    return found


def _differences(actual: Facts, expected: Facts) -> dict[str, str]:
    ours = actual.settings
    return {
        name: f"{printable(name)} is {printable(ours[name], 40)} in actual "
        f"and {printable(value, 40)} in expected"
        for name, value in expected.settings.items()
        if ours.get(name, value) != value and not name.startswith(_INCIDENTAL_SETTINGS)
    }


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
