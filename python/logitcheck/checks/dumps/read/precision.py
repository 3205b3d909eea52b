"""The precision that a run was computed in. A float32 tensor may well come from a 16-bit run."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.dumps.presets import PRECISIONS
from logitcheck.checks.dumps.read.index import DumpFile
from logitcheck.checks.dumps.read.load import Dump, load_dump
from logitcheck.checks.dumps.read.names import PARAMETER_PREFIX, PRECISION_KEY
from logitcheck.checks.dumps.tensors.measure import fitting_dtype, sample
from logitcheck.errors import InputError
from logitcheck.verdict.limits import least_precise

# Masks, constants and whole numbers fit any dtype, so it takes this many other values to tell.
_TELLING_VALUES = 16


def precision_of(dtype: torch.dtype) -> str:
    """float64 and integers count as float32, and 8-bit floats as bfloat16."""
    if dtype.is_floating_point and dtype.itemsize < 4:
        return "float16" if dtype == torch.float16 else "bfloat16"
    return "float32"


def stated_precision(dump: Dump) -> str | None:
    """The lowest precision that its Dumper had seen by then."""
    stated = dump.meta.get(PRECISION_KEY)
    return stated if isinstance(stated, str) and stated in PRECISIONS else None


def shown_precision(files: list[DumpFile], *, trust_pickle: bool) -> str:
    """The precision of a whole run: what its Dumper stated, else any 16-bit dtype, else what its values fit.

    The embeddings of a 16-bit checkpoint fit 16 bits in a float32 run too. So a run counts as 16-bit only if
    its last tensor fits 16 bits, or most of its tensors do.
    """
    fits = []
    for file in {(file.name, file.tags.get("layer_id")): file for file in reversed(files)}.values():
        with suppress(InputError):  # its bundle reports that
            dump = load_dump(file, trust_pickle=trust_pickle)
            if stated := stated_precision(dump):
                return stated
            if not (isinstance(value := dump.value, Tensor) and value.is_floating_point()) or value.is_meta:
                continue
            if value.itemsize < 4:
                return precision_of(value.dtype)
            if not file.name.startswith(PARAMETER_PREFIX) and (fit := _fit(value)):
                fits.append((file, fit))
    narrow = [fit for _, fit in fits if fit != "float32"]
    last = max(fits, key=lambda pair: (pair[0].step, pair[0].dump_index))[1] if fits else "float32"
    return least_precise(narrow) if 2 * len(narrow) > len(fits) else last


def _fit(tensor: Tensor) -> str | None:
    values = sample(tensor)
    values = np.unique(values[np.isfinite(values) & (values != values.round())])
    return precision_of(fitting_dtype(values)) if len(values) >= _TELLING_VALUES else None
