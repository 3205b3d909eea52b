"""A saved trace in place of a model: it can give only the calls that it holds."""

from dataclasses import replace

from logitcheck.runners.runner import Request, Runner
from logitcheck.traces.trace import Trace


class TraceRunner(Runner):
    why_not_widened = "a trace holds only the run that was recorded"

    def __init__(self, trace: Trace) -> None:
        self.trace, self.facts = trace, trace.facts

    def record(self, request: Request) -> Trace:
        by_step = {recording.step: recording for recording in self.trace.recordings}
        return replace(self.trace, recordings=[by_step[step] for step in request.steps])
