"""Everything that is done with one probe."""

from dataclasses import dataclass, field
from typing import NamedTuple

from logitcheck.checks.model.end_to_end import EndToEnd, LogitJudge
from logitcheck.checks.model.probes.probe import Probe
from logitcheck.checks.model.subjects import Subjects
from logitcheck.errors import InputError
from logitcheck.replay.blame import Fault, find_faults
from logitcheck.replay.engine import Replayer, Settings
from logitcheck.replay.links import Lessons
from logitcheck.replay.outcome import Replay
from logitcheck.replay.proof import is_mended_by_weights
from logitcheck.replay.regrouping import regrouped
from logitcheck.replay.source import SourceLine, faulty_lines
from logitcheck.replay.weights.gradients import WeightGradients
from logitcheck.runners.module import fixed_cotangents
from logitcheck.runners.runner import CrashError, Request, UnsupportedError
from logitcheck.traces.store import ACTIVATION_LIMIT, ACTIVATION_MEMORY, TooLargeError
from logitcheck.traces.trace import Trace

NOISE_FACTOR = 3.0

# Of the limit on activations. Actual's trace is kept as it is and in float32, beside the reference's values.
_SHARE_PER_BYTE, _REFERENCES_SHARE = 1 / 12, 1 / 2
_MARGIN = 0.95


class Finding(NamedTuple):
    fault: Fault
    lines: list[SourceLine]
    are_weights_the_cause: bool


@dataclass
class Outcome:
    probe: Probe
    not_run: str | None = None  # why
    crash: CrashError | None = None
    end_to_end: EndToEnd | None = None
    replays: list[Replay] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        gates = self.end_to_end.gates if self.end_to_end else []
        return bool(self.crash or self.findings) or not all(gate.passed for gate in gates)


class Pass(NamedTuple):
    """Actual at one precision, with the reference replayed along it."""

    request: Request
    trace: Trace
    replayer: Replayer
    replay: Replay

    @property
    def place(self) -> int:
        """Of its first failure. Both passes of a probe go through the same sites of the reference."""
        return self.replay.index[self.replay.failures[0]]


class Examiner:
    def __init__(
        self,
        subjects: Subjects,
        logits: LogitJudge | None,
        noise_factor: float = NOISE_FACTOR,
        *,
        memory: int = ACTIVATION_MEMORY,
        limit: int = ACTIVATION_LIMIT,
        training: bool = False,
    ) -> None:
        self._subjects, self._logits, self._lessons = subjects, logits, Lessons()
        self._memory, self._limit, self._training = memory, limit, training
        self._settings = Settings(noise_factor, memory // 2, _REFERENCES_SHARE * limit)
        self.rounding_modules: dict[str, None] = {}  # that make 16-bit tensors even when they are widened

    def replayed(self, probe: Probe) -> Pass:
        """Actual as it is, with nothing blamed."""
        try:
            probe, request, trace = self._recorded(probe)
            self._subjects.calibrated(trace.recordings[0])
            return self._judged(probe, request, trace)
        except (UnsupportedError, CrashError) as error:
            raise InputError(f"the {probe.title} cannot be run: {_refusal('a model', error)}") from error

    def examine(self, probe: Probe) -> Outcome:
        subjects = self._subjects
        try:
            probe, request, trace = self._recorded(probe)
        except (UnsupportedError, CrashError) as error:
            return self._unrecorded(probe, error)
        reference = subjects.calibrated(trace.recordings[0])
        plain = {
            "casts": reference.casts(reference.dtype),
            "dtype": reference.dtype,
            "training": self._training,
        }
        try:
            cotangents = fixed_cotangents if probe.backward else None
            with subjects.expected.blamed_for_errors(probe.reference_steps, cotangents=cotangents, **plain):
                passes = [self._judged(probe, request, trace)]
        except (UnsupportedError, CrashError) as error:
            return Outcome(probe, not_run=_refusal("expected", error))
        passes += self._widened(probe, passes[0])
        if passes[0].replay.failures and len(passes) > 1 and not passes[1].replay.failures:
            passes[0] = passes[0]._replace(
                replay=passes[0].replayer.settled()
            )  # with what that has shown harmless
        outcome = Outcome(probe, replays=[one.replay for one in passes])
        # The earliest failure; and for the same one, the finer pass, whose trials are the more telling.
        if failed := [one for one in reversed(passes) if one.replay.failures]:
            chosen = min(failed, key=lambda one: one.place)
            faults, furthest = find_faults(chosen.replayer, chosen.replay)
            outcome.replays, outcome.findings = [furthest], self._findings(faults, chosen)
        if self._logits and not probe.backward:
            outcome.end_to_end = self._logits.judge(
                probe, passes[0].replayer, passes[0].replay, outcome.failed
            )
        return outcome

    def _recorded(self, probe: Probe) -> tuple[Probe, Request, Trace]:
        """A probe whose activations do not fit is judged at fewer tokens."""
        subjects = self._subjects
        dtype = subjects.actual.facts.dtype
        limit = self._limit * _SHARE_PER_BYTE * min(dtype.itemsize if dtype else 4, 4)
        while True:
            request = Request(
                probe.steps,
                backward=probe.backward,
                is_training=self._training,
                memory=self._memory // 2,
                limit=limit,
            )
            try:
                if probe.backward:
                    gradients = (
                        subjects.reference.gradients
                        if subjects.reference
                        else WeightGradients(subjects.pairing)
                    )
                    request = request._replace(transposed=gradients.transposed)
                return probe, request, subjects.actual.record(request)
            except TooLargeError as error:
                thinner = probe.thinned(_MARGIN * error.limit / error.needed)
                if thinner is None or thinner.size >= probe.size:
                    raise
                probe = thinner

    def _unrecorded(self, probe: Probe, error: UnsupportedError | CrashError) -> Outcome:
        subjects = self._subjects
        try:
            cotangents = fixed_cotangents if probe.backward else None
            if not (probe.backward and isinstance(error, UnsupportedError)):
                subjects.expected.run_plainly(
                    probe.reference_steps, cotangents=cotangents, dtype=subjects.expected.facts.dtype
                )
        except (UnsupportedError, CrashError) as refusal:
            return Outcome(probe, not_run=_refusal("expected", refusal))
        if (
            isinstance(error, UnsupportedError)
            or probe.is_optional
            or (error.is_refusal and subjects.is_alone)
        ):
            return Outcome(probe, not_run=_refusal("actual", error))
        return Outcome(probe, crash=error)

    def _judged(self, probe: Probe, request: Request, trace: Trace) -> Pass:
        subjects = self._subjects
        assert subjects.reference is not None
        recordings = regrouped(trace.recordings, probe.plain_steps) if probe.plain_steps else trace.recordings
        precision = (
            subjects.reference.widened_precision if request.is_widened else subjects.reference.precision
        )
        settings = self._settings._replace(reuses_floors=subjects.can_widen)
        replayer = Replayer(
            subjects.reference, recordings, precision, self._lessons, settings, backward=probe.backward
        )
        return Pass(request, trace, replayer, replayer.settled())

    def _widened(self, probe: Probe, native: Pass) -> list[Pass]:
        """A 16-bit actual once more in float32, where a fault a thousand times smaller shows."""
        subjects = self._subjects
        if not subjects.can_widen or subjects.reference is None:
            return []
        request = native.request._replace(is_widened=True, limit=self._limit * _SHARE_PER_BYTE * 4)
        try:
            trace = subjects.actual.record(request)
        except (CrashError, UnsupportedError) as error:
            subjects.stop_widening(f"it does not run in it ({error})")
            return []
        for recording in trace.recordings:
            self.rounding_modules |= dict.fromkeys(
                call.module for call in recording.calls if call.is_rounding
            )
        return [self._judged(probe, request, trace)]

    def _findings(self, faults: list[Fault], chosen: Pass) -> list[Finding]:
        subjects, logged = self._subjects, None
        if not subjects.is_alone:  # its two runs differ in shape, so their operations cannot be matched
            logged = subjects.actual.record(chosen.request._replace(operations=True))
        return [
            Finding(
                fault,
                faulty_lines(fault, chosen.replayer, logged.recordings[fault.point.step], logged.sources)
                if logged
                else [],
                is_mended_by_weights(fault, chosen.replayer, subjects.weights),
            )
            for fault in faults
        ]


def _refusal(side: str, error: UnsupportedError | CrashError) -> str:
    return f"{side} {error}" if isinstance(error, UnsupportedError) else f"{side} raises {error}"
