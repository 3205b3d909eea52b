"""Everything that is done with one probe."""

from contextlib import closing
from dataclasses import dataclass, field

from logitcheck.checks.live.blame import Fault
from logitcheck.checks.live.passes import Lessons, NotUpcastError, Pass, Recording, UpcastPass
from logitcheck.checks.live.probes.probe import Probe
from logitcheck.checks.live.side import Side
from logitcheck.checks.live.subjects import Subjects
from logitcheck.checks.live.trace.recording import Recorder, regrouped
from logitcheck.checks.live.trace.store import Store, StoreError
from logitcheck.checks.live.trail import Trail
from logitcheck.checks.live.whole_run import LogitJudge, WholeRun
from logitcheck.errors import InputError
from logitcheck.runners.models.convention import UnsupportedError, described


@dataclass(frozen=True)
class Crash:
    module: str
    message: str


@dataclass
class Outcome:
    probe: Probe
    not_run: str | None = None  # why
    crash: Crash | None = None
    whole_run: WholeRun | None = None
    trails: list[Trail] = field(default_factory=list)
    fault: Fault | None = None
    faulty_trail: Trail | None = None

    @property
    def failed(self) -> bool:
        gates = self.whole_run.gates if self.whole_run else []
        return bool(self.crash or self.fault) or not all(gate.passed for gate in gates)


@dataclass
class Examiner:
    subjects: Subjects
    logit_judge: LogitJudge
    noise_factor: float
    memory: int
    lessons: Lessons = field(default_factory=Lessons)

    def examine(self, probe: Probe) -> Outcome:
        subjects = self.subjects
        with closing(Store(self.memory)) as store:
            recorder = Recorder(store, subjects.gradients, subjects.cuts)
            try:
                subjects.expected.run(
                    probe.reference_steps, subjects.reference(), recorder, backward=probe.backward
                )
            except StoreError:
                raise
            except Exception as error:
                return Outcome(probe, not_run=_refusal(subjects.expected, error))
            try:
                logits = None if probe.backward else subjects.actual.logits(probe, probe.steps, {})
            except Exception as error:
                return self._crashed(probe, error)
            stages = regrouped(recorder.stages, probe.steps, store) if probe.plain_steps else recorder.stages
            recording, outcome = Recording(probe, recorder.stages, stages), Outcome(probe)
            if logits is not None:
                outcome.whole_run = self.logit_judge.judge(logits, recording)
                del logits
            try:
                self._judge_modules(recording, outcome)
            except Exception:
                try:
                    subjects.actual.run(probe.steps, {}, backward=probe.backward)
                except Exception as error:
                    return self._crashed(probe, error)
                raise
            return outcome

    def _judge_modules(self, recording: Recording, outcome: Outcome) -> None:
        native = Pass(self.subjects, recording, self.lessons, self.noise_factor)
        trails = {native: native.trail()}
        if self.subjects.can_upcast:
            upcast, released = (
                UpcastPass(self.subjects, recording, self.lessons, self.noise_factor),
                set(self.lessons.released),
            )
            try:
                trails[upcast] = upcast.trail()
            except NotUpcastError:
                self.subjects.stop_upcasting("it rounds to 16 bits whatever its weights are")
            except Exception as error:
                self.subjects.stop_upcasting(f"it does not run in it ({described(error)})")
            if trails[native].failures and self.lessons.released != released:
                trails[native] = native.trail()
        outcome.trails = list(trails.values())
        # The earliest failure; and for the same one, the finer pass, whose trials are the more telling.
        failed = [(run, trail) for run, trail in reversed(trails.items()) if trail.failures]
        if failed:
            run, trail = min(failed, key=lambda found: _place(found[1]))
            outcome.fault, outcome.faulty_trail = run.fault(trail), trail

    def _crashed(self, probe: Probe, error: Exception) -> Outcome:
        actual = self.subjects.actual
        declines = isinstance(error, NotImplementedError) and self.subjects.is_alone
        if isinstance(error, UnsupportedError) or declines or probe.is_optional:
            return Outcome(probe, not_run=_refusal(actual, error))
        return Outcome(probe, crash=Crash(actual.module_of(error), described(error)))


def _place(trail: Trail) -> tuple[int, int]:
    first = trail.failures[0]
    assert first.record is not None
    return first.step, first.record.order


def _refusal(side: Side, error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return f"{side.name} {error}"
    if isinstance(error, InputError):
        return f"{side.name} fails: {error}"
    return f"{side.name} raises {described(error)}"
