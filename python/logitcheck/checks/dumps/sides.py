"""One side of a bundle, from its files to whole tensors."""

from torch import Tensor

from logitcheck.checks.dumps.layout.auxiliary import Auxiliary
from logitcheck.checks.dumps.layout.unshard import Assembled, unshard_side
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.read.dims import Dims
from logitcheck.checks.dumps.read.index import DumpFile
from logitcheck.checks.dumps.read.load import Dump, load_dump
from logitcheck.checks.dumps.read.overrides import overridden_dims
from logitcheck.errors import InputError, LayoutError
from logitcheck.verdict.notes import Notes


def load_files(files: list[DumpFile], options: Options, notes: Notes) -> list[Dump]:
    dumps = []
    for file in files:
        try:
            dumps.append(load_dump(file, trust_pickle=options.trust_pickle))
        except InputError as error:
            notes.error("unreadable", str(error))
    return dumps


def unshard(dumps: list[Dump], side: Auxiliary, options: Options, notes: Notes) -> Assembled:
    """Empties `dumps`, so that the shards' pages are unmapped before the other side's are read."""
    try:
        return unshard_side(
            side.label, dumps, given_dims(dumps[0].file, side.label, options), side.lengths_of, notes
        )
    except LayoutError as error:
        raise LayoutError(f"{side.label}: {error}") from None
    finally:
        dumps.clear()


def assemble(files: list[DumpFile], side: Auxiliary, options: Options) -> Assembled:
    """For a side that has no verdict of its own to fail: whatever is wrong with it is a LayoutError."""
    notes = Notes()
    dumps = load_files(files, options, notes)
    if notes.errors or not all(isinstance(dump.value, Tensor) for dump in dumps):
        raise LayoutError(notes.errors[0].message if notes.errors else "it is not a tensor")
    whole = unshard(dumps, side, options, notes)
    if problems := notes.errors + notes.gaps:
        raise LayoutError(problems[0].message)
    return whole


def given_dims(file: DumpFile, label: str, options: Options) -> Dims | None:
    """The noise run takes the baseline's overrides."""
    return overridden_dims(options.overrides, file.name, "target" if label == "target" else "baseline")
