"""The calls that a saved trace holds, as probes."""

from collections.abc import Iterator

from logitcheck.checks.model.probes.probe import Probe
from logitcheck.errors import InputError
from logitcheck.traces.recording import Recording
from logitcheck.traces.trace import Trace


def recorded_probes(trace: Trace) -> Iterator[Probe]:
    """One for each call and those that continue from its cache, and one more for its backward pass."""
    weights = (one for step in trace.steps for one in step.weights.values())
    is_cut = any(one.before.cuts for one in weights)
    is_cut |= any(
        entry.value.spread and site.is_gradient
        for one in trace.recordings
        for site, entry in one.entries.items()
    )
    if is_cut or not trace.recordings:
        raise InputError(
            "this trace holds a sharded model's training step; check it with logitcheck.check_step"
        )
    chains: list[list[Recording]] = []
    for number, recording in enumerate(trace.recordings, 1):
        if recording.obstacle:
            raise InputError(f"call {number} of the trace cannot be repeated: {recording.obstacle}")
        chains += [] if recording.step.is_continued and chains else [[]]
        chains[-1].append(recording)
    for number, chain in enumerate(chains, 1):
        title = "the recorded call" if len(chains) == 1 else f"recorded call {number}"
        steps, grid = [recording.step for recording in chain], chain[0].step.grid
        counted = grid.places >= 0 if grid and len(chain) == 1 else None
        yield Probe(
            "trace", title + f", and {len(chain) - 1} from its cache" * (len(chain) > 1), steps, counted
        )
        if len(chain) == 1 and chain[0].has_gradients:
            yield Probe("backward", f"backward of {title}", steps, counted, backward=True)
