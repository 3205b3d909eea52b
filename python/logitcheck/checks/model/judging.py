"""Judging one probe: record actual, replay the reference, and trace each failure to its source."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from logitcheck.checks.model.dropout import OtherPathsError, by_spread, random_sides
from logitcheck.checks.model.end_to_end import EndToEnd, LogitJudge
from logitcheck.checks.model.probes.probe import Probe
from logitcheck.checks.model.refusals import Error, NotRun, not_run
from logitcheck.checks.model.replaying import ProbeReplayer, Replayed
from logitcheck.replay.blame import Fault, find_faults
from logitcheck.replay.outcome import Replay
from logitcheck.replay.proof import factor_of, is_mended_by_weights
from logitcheck.replay.source import SourceLine, faulty_lines
from logitcheck.runners.module import fixed_cotangents
from logitcheck.runners.runner import CrashError, UnsupportedError
from logitcheck.traces.store import TooLargeError


class TracedFault(NamedTuple):
    fault: Fault
    lines: list[SourceLine]
    are_weights_the_cause: bool
    factor: float | None = None  # if the wrong tensor is a multiple of the right one


@dataclass
class ProbeOutcome:
    probe: Probe
    not_run: NotRun | None = None
    crash: CrashError | None = None
    end_to_end: EndToEnd | None = None
    replays: list[Replay] = field(default_factory=list)
    findings: list[TracedFault] = field(default_factory=list)
    random_sides: list[str] = field(default_factory=list)  # that draw random numbers, if those differ
    spread: float = 0.0  # the smallest error that could then show in a module that draws
    counts_padding: bool = False  # in its positions, and this is actual's only fault

    @property
    def failed(self) -> bool:
        gates = self.end_to_end.gates if self.end_to_end else []
        return bool(self.crash or self.findings) or not all(gate.passed for gate in gates)


class ProbeJudge:
    def __init__(self, replays: ProbeReplayer, logits: LogitJudge | None) -> None:
        self._replays, self._models, self._logits = replays, replays.models, logits

    def judge(self, probe: Probe) -> ProbeOutcome:
        try:
            outcome = self._judged(probe)
        except TooLargeError as error:
            if probe.name in ("inputs", "trace"):
                raise
            return ProbeOutcome(probe, NotRun(str(error), is_gap=True))
        is_declined = outcome.not_run and not outcome.not_run.is_gap
        return self.judge(probe.fallback) if is_declined and probe.fallback else outcome

    def _judged(self, probe: Probe) -> ProbeOutcome:
        models = self._models
        if probe.backward and models.reference and models.reference.quantisation.modules:
            return ProbeOutcome(probe, NotRun("actual is quantised"))
        try:
            native = self._replays.recorded(probe)
        except (UnsupportedError, CrashError) as error:
            return self._unfinished(probe, error, self._error_of_expected(probe))
        probe, reference = native.probe, models.calibrated(native.trace.recordings[0])
        options = {"casts": reference.casts(reference.dtype), "dtype": reference.dtype, **self._mode(probe)}
        try:
            with models.expected.blamed_for_errors(probe.reference_steps, **options):
                runs = self._replays.judged(native)
        except (UnsupportedError, CrashError) as error:
            return self._unfinished(probe, None, error)
        if _fail(runs) and (others := self._without_positions(probe)):
            # An export cannot take more than its inputs. A port that counts its padding can be mended.
            if not (
                _fail(others) or models.actual.is_exported or models.actual.has_parameter("position_ids")
            ):
                return replace(self._blamed(runs), counts_padding=True)
            runs = max(runs, others, key=lambda one: (not _fail(one), len(one[0].replay.verified)))
        failures = (one.replay.failures[0] for one in runs if one.replay.failures)
        # If the forward pass agrees, both sides drew the same dropout masks, and only gradients can be wrong.
        if probe.is_training and not all(point.site.is_gradient for point in failures):
            sides = random_sides(self._replays, runs[-1].recorded)
            outcome = self._by_spread(runs[-1]) if len(sides) == 2 else self._blamed(runs)
            return replace(outcome, probe=probe, random_sides=sides)
        return self._blamed(runs)

    def _without_positions(self, probe: Probe) -> list[Replayed]:
        """The probe with no position ids for either side, if only one takes them. Else it is empty."""
        actual, expected = self._models.actual, self._models.expected
        is_alike = actual.has_parameter("position_ids") == expected.has_parameter("position_ids")
        if probe.without_positions is None or is_alike:
            return []
        try:
            expected.run_plainly(probe.without_positions.steps)
            return self._replays.judged(self._replays.recorded(probe.without_positions))
        except (UnsupportedError, CrashError):  # that side needs them
            return []

    def _blamed(self, runs: list[Replayed]) -> ProbeOutcome:
        probe = runs[0].recorded.probe
        outcome = ProbeOutcome(probe, replays=[one.replay for one in runs])
        # Take the earliest failure. If both precisions show it, float32 locates it better.
        for chosen in sorted(
            (one for one in runs[::-1] if one.replay.failures), key=lambda one: one.first_failure
        ):
            faults, furthest = find_faults(chosen.replayer, chosen.replay)
            outcome.replays, outcome.findings = [furthest], self._findings(faults, chosen)
            if faults:  # or else they were all in skipped modules
                break
        if self._logits and not (probe.backward or self._has_skipped(runs[0])):
            outcome.end_to_end = self._logits.judge(probe, runs[0].replayer, runs[0].replay, outcome.failed)
        return outcome

    def _by_spread(self, training: Replayed) -> ProbeOutcome:
        probe = training.recorded.probe
        in_eval = self._replays.judged(self._replays.recorded(replace(probe, is_training=False)))
        if (outcome := self._blamed(in_eval)).failed:
            return outcome
        try:
            fault, resolution = by_spread(self._replays, training.recorded, in_eval[-1])
        except OtherPathsError:
            return ProbeOutcome(probe, NotRun("random numbers decide which modules run", is_gap=True))
        return replace(outcome, findings=[TracedFault(fault, [], False)] if fault else [], spread=resolution)

    def _unfinished(self, probe: Probe, actual: Error | None, expected: Error | None) -> ProbeOutcome:
        verdict = not_run(
            actual, expected, is_self_check=self._models.is_self_check, is_optional=probe.is_optional
        )
        return ProbeOutcome(
            probe, verdict, actual if verdict is None and isinstance(actual, CrashError) else None
        )

    def _error_of_expected(self, probe: Probe) -> Error | None:
        expected = self._models.expected
        try:
            expected.run_plainly(probe.reference_steps, dtype=expected.facts.dtype, **self._mode(probe))
        except (UnsupportedError, CrashError) as error:
            return error
        return None

    def _mode(self, probe: Probe) -> dict[str, object]:
        return {"cotangents": fixed_cotangents if probe.backward else None, "training": probe.is_training}

    def _has_skipped(self, native: Replayed) -> bool:
        calls = (call for recording in native.recorded.trace.recordings for call in recording.calls)
        return any(call.module in native.replayer.precision.skipped for call in calls)

    def _findings(self, faults: list[Fault], chosen: Replayed) -> list[TracedFault]:
        models, logged = self._models, None
        # A self-check's two runs differ in shape, so their operations do not match.
        if faults and not models.is_self_check:
            logged = self._replays.again(chosen.recorded, operations=True).trace
        return [
            TracedFault(
                fault,
                faulty_lines(fault, chosen.replayer, logged.recordings[fault.point.step], logged.sources)
                if logged
                else [],
                is_mended_by_weights(fault, chosen.replayer, models.weights),
                factor_of(fault, chosen.replayer) if fault is faults[0] else None,
            )
            for fault in faults
        ]


def _fail(runs: list[Replayed]) -> bool:
    return any(one.replay.failures for one in runs)
