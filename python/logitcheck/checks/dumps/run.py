"""One run's dumps, from their files to whole tensors."""

from contextlib import suppress
from functools import cached_property

from torch import Tensor

from logitcheck.checks.dumps.layout.auxiliary import Auxiliary
from logitcheck.checks.dumps.layout.unshard import Assembled, unshard_side
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.read.dims import Dims
from logitcheck.checks.dumps.read.index import DumpDirectory, DumpFile
from logitcheck.checks.dumps.read.load import Dump, load_dump
from logitcheck.checks.dumps.read.names import is_named_logits
from logitcheck.checks.dumps.read.overrides import overridden_dims
from logitcheck.checks.dumps.read.precision import shown_precision
from logitcheck.errors import InputError, LayoutError
from logitcheck.verdict.notes import Notes


class DumpedRun:
    """The baseline, the target or the noise run. `files` are those within the range of steps."""

    def __init__(self, label: str, directory: DumpDirectory, files: list[DumpFile], options: Options) -> None:
        self.label, self.directory, self.files, self.options = label, directory, files, options
        self.auxiliary = Auxiliary(label, files, options)

    @cached_property
    def precision(self) -> str:
        return shown_precision(self.directory.files, trust_pickle=self.options.trust_pickle)

    def load(self, file: DumpFile) -> Dump:
        return load_dump(file, trust_pickle=self.options.trust_pickle)

    def load_readable(self, files: list[DumpFile], notes: Notes) -> list[Dump]:
        """Each file that cannot be read becomes an error in `notes`."""
        dumps = []
        for file in files:
            try:
                dumps.append(self.load(file))
            except InputError as error:
                notes.error("unreadable", str(error))
        return dumps

    def unshard(self, dumps: list[Dump], notes: Notes) -> Assembled:
        """Empties `dumps`, so that the shards' pages are unmapped before the other run's are read."""
        override = self._override(dumps[0].file)
        try:
            return unshard_side(self.label, dumps, override, self.auxiliary.lengths_of, notes)
        except LayoutError as error:
            raise LayoutError(f"{self.label}: {error}") from None
        finally:
            dumps.clear()

    def assemble(self, files: list[DumpFile]) -> Assembled:
        """Load and unshard a value that gets no verdict. Whatever is wrong with it is a LayoutError."""
        notes = Notes()
        dumps = self.load_readable(files, notes)
        if notes.errors or not all(isinstance(dump.value, Tensor) for dump in dumps):
            raise LayoutError(notes.errors[0].message if notes.errors else "it is not a tensor")
        whole = self.unshard(dumps, notes)
        if problems := notes.errors + notes.gaps:
            raise LayoutError(problems[0].message)
        return whole

    def holds_logits(self, file: DumpFile) -> bool:
        """Going by its name or its dims, for a file that was not compared."""
        dims = self._override(file)
        with suppress(InputError, LayoutError):
            dims = dims or self.load(file).dims
        axis = self.options.vocabulary_axis(file.name, dims.axes if dims else None)
        return is_named_logits(file.name) or axis is not None

    def _override(self, file: DumpFile) -> Dims | None:
        """The noise run takes the baseline's overrides."""
        side = "target" if self.label == "target" else "baseline"
        return overridden_dims(self.options.overrides, file.name, side)
