"""Recording actual on a probe, and replaying the reference along it."""

from typing import NamedTuple

from logitcheck.checks.model.pair import ModelPair
from logitcheck.checks.model.probes.probe import Probe
from logitcheck.replay.engine import Replayer, Settings
from logitcheck.replay.jitter import LARGEST_JITTER, NUDGE, jitter
from logitcheck.replay.links import KnownSites
from logitcheck.replay.outcome import Replay
from logitcheck.runners.runner import CrashError, Request, UnsupportedError, Variation
from logitcheck.traces.regrouping import regrouped
from logitcheck.traces.store import TooLargeError
from logitcheck.traces.trace import Trace

# Shares of the limit on activations. Actual's trace, in 2 and in 4 bytes a value, takes one half together.
_SHARE_PER_BYTE, _REFERENCES_SHARE = 1 / 12, 1 / 2
_MARGIN = 0.95


class Recorded(NamedTuple):
    probe: Probe
    request: Request
    trace: Trace


class Replayed(NamedTuple):
    """Actual at one precision, with the reference replayed along it."""

    recorded: Recorded
    replayer: Replayer
    replay: Replay

    @property
    def first_failure(self) -> int:
        """Its index among the reference's points, which are the same at either precision."""
        return self.replay.index[self.replay.failures[0]]


class ProbeReplayer:
    def __init__(self, models: ModelPair, noise_factor: float, memory: int, limit: int) -> None:
        self.models, self._known, self._limit = models, KnownSites(), limit
        self._settings = Settings(noise_factor, memory // 2, _REFERENCES_SHARE * limit)

    def recorded(self, probe: Probe) -> Recorded:
        """A probe whose activations do not fit is judged at fewer tokens."""
        models = self.models
        dtype = models.actual.facts.dtype
        request = Request(
            probe.steps,
            backward=probe.backward,
            is_training=probe.is_training,
            variation=self.variations(probe)[0],
            transposed=models.gradients.transposed if probe.backward else (),
            memory=self._settings.memory,
            limit=self._limit * _SHARE_PER_BYTE * min(dtype.itemsize if dtype else 4, 4),
        )
        while True:
            try:
                return Recorded(probe, request, models.actual.record(request))
            except TooLargeError as error:
                thinner = probe.thinned(_MARGIN * error.limit / error.needed)
                if thinner is None or thinner.size >= probe.size:
                    raise
                probe, request = thinner, request._replace(steps=thinner.steps)

    def variations(self, probe: Probe) -> tuple[Variation, Variation]:
        """Actual's and expected's. In training, weights of all zeros or ones would hide gradients."""
        return self.models.fresh[:2] if probe.is_training else (Variation(), Variation())

    def judged(self, native: Recorded) -> list[Replayed]:
        """The probe at actual's own precision; and if that is 16 bits, also in float32, where more shows."""
        first = self._settled(native)
        if (widened := self.widened(native)) is None:
            return [first]
        second = self._settled(widened)
        if second.replay.failures and not first.replay.failures:
            second = self._without_jitter(second)
        if first.replay.failures and not second.replay.failures:  # float32 found a difference harmless
            first = first._replace(replay=first.replayer.judged())
        return [first, second]

    def widened(self, native: Recorded) -> Recorded | None:
        if not self.models.can_widen:
            return None
        request = native.request._replace(is_widened=True, limit=self._limit * _SHARE_PER_BYTE * 4)
        try:
            trace = self.models.actual.record(request)
        except (CrashError, UnsupportedError) as error:
            self.models.stop_widening(f"it does not run in float32 ({error})")
            return None
        if trace.recordings[0].products:
            self.models.stop_widening("its float32 products are rounded whatever torch's switches say")
            return None
        return Recorded(native.probe, request, trace)

    def replayer(self, recorded: Recorded, *, seed: int = 0, baseline_seed: int | None = None) -> Replayer:
        (probe, request, trace), reference = recorded, self.models.reference
        assert reference is not None
        recordings = regrouped(trace.recordings, probe.plain_steps) if probe.plain_steps else trace.recordings
        settings = self._settings._replace(
            reuses_floors=self.models.can_widen,
            variation=self.variations(probe)[1]._replace(seed=seed, factor=request.variation.factor),
            baseline_seed=baseline_seed,
        )
        precision = reference.widened_precision if request.is_widened else reference.precision
        return Replayer(reference, recordings, precision, self._known, settings, backward=request.backward)

    def again(self, recorded: Recorded, **changes: object) -> Recorded:
        request = recorded.request._replace(**changes)  # type: ignore[arg-type]
        return Recorded(recorded.probe, request, self.models.actual.record(request))

    def _settled(self, recorded: Recorded) -> Replayed:
        replayer = self.replayer(recorded)
        return Replayed(recorded, replayer, replayer.judged())

    def _without_jitter(self, widened: Replayed) -> Replayed:
        recorded, replayer, replay = widened
        if not replay.scores[replay.failures[0].key].error < LARGEST_JITTER:
            return widened
        nudged = self.again(recorded, variation=recorded.request.variation._replace(factor=NUDGE))
        replayer.jitter = jitter(replayer, self.replayer(nudged), replay.run.plan)
        del nudged  # its activations count against the limit
        return Replayed(recorded, replayer, replayer.judged())
