"""Which of expected's modules each of a rank's stands for.

The weights say so, whatever the names are: a pipeline's stage may number its layers from 0, and one fused
projection may stand for three. A module without weights goes by its name inside its parent.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from logitcheck.traces.names import common_owner, is_within, outwards, owner_of


def counterparts_of(
    modules: Iterable[str], owners: Mapping[str, Collection[str]], expected: Collection[str]
) -> dict[str, list[str]]:
    """`modules` has parents first. `owners` maps those with weights to expected's that hold the same."""
    inside: dict[str, set[str]] = defaultdict(set)
    for module, theirs in owners.items():
        for outer in outwards(module)[1:]:
            inside[outer].update(theirs)
    found: dict[str, list[str]] = {}
    for module in modules:
        own, last = list(owners.get(module, ())), module.rpartition(".")[2]
        held = inside[module].union(own)
        parents = found.get(owner_of(module), ())
        named = [f"{parent}.{last}".lstrip(".") for parent in parents] if module else [""]
        named = [name for name in named if name in expected and all(is_within(one, name) for one in held)]
        by_weights = [common_owner(held)] if inside[module] else own
        is_named_container = named and module and inside[module]
        found[module] = named if is_named_container else list(dict.fromkeys([*named, *by_weights]))
    return found
