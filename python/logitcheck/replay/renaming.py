"""Which of actual's names mean the same as expected's, although a wrapper stands before or inside them."""

from collections.abc import Collection

from logitcheck.traces.names import is_within, outwards, owner_of

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_DEEPEST_PREFIX = 4


class Renaming:
    """It exchanges the two prefixes that make the most names equal, as `module.model` and `model`."""

    def __init__(self, actual: Collection[str], expected: Collection[str]) -> None:
        ours, theirs = ({_bare(name): name for name in reversed(list(side))} for side in (actual, expected))
        tails = [{prefix: _tails(side, prefix) for prefix in _prefixes(side)} for side in (ours, theirs)]
        pairs = [(one, other) for one in tails[0] for other in tails[1]]
        own, other = max(pairs, key=lambda pair: len(tails[0][pair[0]] & tails[1][pair[1]]))
        bare = {name: name for name in theirs if name in ours and name}
        for tail in tails[0][own] & tails[1][other]:
            bare[_joined(other, tail)] = _joined(own, tail)
        self.to_actual = {theirs[name]: ours[alias] for name, alias in bare.items()}
        back = {alias: theirs[name] for name, alias in bare.items()}
        self.to_expected = {"": ""} | {name: back[_bare(name)] for name in actual if _bare(name) in back}

    def weight_in_expected(self, name: str) -> str | None:
        owner = self.to_expected.get(owner_of(name))
        return None if owner is None else _joined(owner, name.rpartition(".")[2])


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _joined(prefix: str, tail: str) -> str:
    return f"{prefix}.{tail}".strip(".")


def _prefixes(names: Collection[str]) -> list[str]:
    """The shortest first, so that they win a tie."""
    found = {
        outer for name in names if name.count(".") <= _DEEPEST_PREFIX for outer in outwards(owner_of(name))
    }
    return sorted(
        (one for one in found if not any(map(str.isdigit, one.split(".")))), key=lambda one: (len(one), one)
    )


def _tails(names: Collection[str], prefix: str) -> set[str]:
    return {name[len(prefix) :].lstrip(".") for name in names if is_within(name, prefix)}
