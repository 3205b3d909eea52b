"""Which of expected's modules each of actual's stands for, judged by the weights that they hold."""

from collections import defaultdict
from collections.abc import Collection

from logitcheck.checks.live.weights.pairing import Pairing
from logitcheck.runners.models.insides import is_within, outwards, owner_of


def module_aliases(pairing: Pairing, actual: Collection[str], expected: Collection[str]) -> dict[str, str]:
    """By name in actual, outer modules first. An alias is a guess: the two may have other boundaries."""
    sources: dict[str, set[str]] = defaultdict(set)  # expected's weights that a module of actual holds
    holders: dict[str, set[str]] = defaultdict(set)  # actual's weights that a module of expected holds
    for name, pair in pairing.pairs.items():
        if len(pair.origins) == 1 and not pair.is_ambiguous:
            for source in {piece.name for piece in pair.origins[0]}:
                for module in outwards(owner_of(name)):
                    sources[module].add(source)
                for module in outwards(owner_of(source)):
                    holders[module].add(name)
    aliases = {"": ""}
    for module in actual:
        parent, _, last = module.rpartition(".")
        same_place = f"{aliases[parent]}.{last}".lstrip(".") if parent in aliases else None
        held = sources[module]
        if module in expected:
            aliases[module] = module
        elif same_place and same_place in expected and all(is_within(one, same_place) for one in held):
            aliases[module] = same_place
        elif held:
            around = next(
                one for one in outwards(owner_of(min(held))) if all(is_within(w, one) for w in held)
            )
            is_whole = all(is_within(weight, module) for weight in holders[around])
            if is_whole and (around or len(held) == len(sources[""])):
                aliases[module] = around
    return aliases
