"""One result from the findings on both sides."""

from collections.abc import Iterator

import torch

from logitcheck.checks.rollout.clean_pass import CleanPass
from logitcheck.checks.rollout.findings import SideFindings
from logitcheck.checks.rollout.floors import LogprobFloor
from logitcheck.checks.rollout.hypotheses import SideErrors, size_of
from logitcheck.checks.rollout.prediction import sensitivity
from logitcheck.checks.rollout.result import RolloutResult
from logitcheck.checks.rollout.sampling_test import SamplingTest, check_sampling
from logitcheck.checks.rollout.scoring import scores_of
from logitcheck.logits.monitor.causes import WRONG_VALUES
from logitcheck.report.text import number, some_of
from logitcheck.traces.facts import name_of
from logitcheck.verdict.limits import USELESS_FLOOR


def judged(
    clean: CleanPass,
    sides: list[SideFindings],
    metrics: dict[str, float],
    tests_sampling: bool,
    warnings: list[str],
) -> RolloutResult:
    sample, wrong = clean.sample, [one for one in sides if one.is_wrong]
    gates = [gate for one in sides for gate in one.gates]
    causes = list(dict.fromkeys(cause for one in wrong for cause in one.causes))
    hints = list(dict.fromkeys(hint for one in wrong for hint in one.hints))
    at_fault, gaps = {one.at_fault for one in wrong}, list[str]()
    has_wrong_values = any(one.kind in WRONG_VALUES for one in causes)
    if len(wrong) == 2 and not has_wrong_values and _agree(clean, *(one.side for one in wrong)):
        gates, at_fault, hints = [gate for gate in gates if gate.passed], set(), []
        causes = [one for one in causes if one.kind != "input_padding"]  # it is the mask that was not given
        gaps.append(
            "The sides agree with each other, but not with a clean float32 pass of the model. Give the "
            "sampler's settings, the attention mask, and the weights that the trainer scored them with."
        )
    sampling = SamplingTest(resolution=["Whether the tokens were drawn from these logprobs was not tested."])
    if not wrong and tests_sampling:
        sampling = check_sampling(clean)
        gates, causes, hints = [*gates, *sampling.gates], [*sampling.causes], [*sampling.hints]
        gaps += sampling.gaps
        at_fault = {"rollout"} if any(not gate.passed for gate in sampling.gates) else set()
    floor = max((one.side.measured.floor for one in sides), key=lambda one: one.typical)
    if (floor.typical * clean.prediction.noise).square().mean() / 2 > USELESS_FLOOR:
        gaps.append(
            f"Rounding to {name_of(floor.dtype)} moves this model's logprobs so far that it would excuse "
            "almost anything. Run both sides in a finer dtype."
        )
    worst = list(
        dict.fromkeys(sample.rollouts[sequence].row for one in wrong for sequence in one.side.wrong_sequences)
    )
    is_everywhere = any(len(one.evidence.get("rows", ())) == len(sample.rollouts) for one in causes)
    if at_fault and 0 < len(worst) < len(sample.rollouts) and not is_everywhere:
        hints.append(
            f"The error shows in {'rows' if len(worst) > 1 else 'row'} {some_of(list(map(str, worst)), 8)} "
            f"of the batch, out of the {len(sample.rollouts)} that were scored again."
        )
    if all(gate.passed for gate in gates):
        hints += _head_advice(clean)
    return RolloutResult(
        side=at_fault.pop() if len(at_fault) == 1 else None,
        rows=[one.row for one in sample.rollouts],
        worst=worst,
        tokens=len(sample.tokens),
        metrics=metrics,
        gates=gates,
        causes=causes,
        hints=hints,
        gaps=gaps,
        resolution=[*_resolution(clean, floor), *sampling.resolution],
        warnings=warnings,
    )


def _agree(clean: CleanPass, one: SideErrors, other: SideErrors) -> bool:
    """Whether two wrong sides are far nearer to each other than to the clean pass, and as near as noise."""
    apart = ((one.logprobs - other.logprobs) / clean.prediction.noise).nan_to_num(0, 0, 0)
    is_near = clean.floors.ratio(apart / 2, clean.sample.tokens, clean.floors.coarse) <= clean.floors.factor
    return is_near and float(apart.abs().mean()) < min(size_of(one.errors), size_of(other.errors)) / 2


def _head_advice(clean: CleanPass) -> Iterator[str]:
    """If rounding the logits alone makes most of the noise."""
    floor, (logits, tokens) = clean.floors.own, clean.rows
    if floor.dtype == torch.float32:
        return
    targets, exact = clean.sample.targets[tokens], clean.scores.logprob[tokens]
    rounded = scores_of(logits.to(floor.dtype), targets, 1, temperature=clean.scorer.temperature)
    errors = ((rounded.logprob - exact) / sensitivity(exact)).nan_to_num(0, 0, 0)
    share = float(errors.square().sum() / floor.errors[tokens].square().sum().clamp(min=1e-30))
    if share > 0.5:
        yield (
            f"Rounding the logits makes {min(share, 1):.0%} of the noise's variance. An LM head in float32 "
            "on both sides would remove that."
        )


def _resolution(clean: CleanPass, floor: LogprobFloor) -> Iterator[str]:
    sample, floors = clean.sample, clean.floors
    size = floor.typical * float(clean.prediction.noise.square().mean().sqrt())
    yield (
        f"Rounding to {name_of(floor.dtype)} moves a logprob by about {number(size)}, and a fault shows "
        f"from {floors.factor:g} times that."
    )
    if floor.dtype != floors.own.dtype:
        yield (
            "The model is in float32, and a side was taken to compute in 16 bits. If none does, give "
            "precision='float32'."
        )
    if floor.rerouting:
        yield (
            f"Rounding may send a token to another expert, so up to {floor.rerouting.share:.0%} of the "
            "tokens may be further off."
        )
    if "trainer" not in sample.logprobs:
        yield (
            "The trainer's own logprobs were not given, so its dropout, packing and loss code were not seen."
        )
    if len(sample.tokens) < (total := int(sample.batch.is_sampled.sum())):
        chosen = (
            "The sides' largest gaps are among them"
            if "trainer" in sample.logprobs
            else "With trainer_logprobs, the worst are picked from all"
        )
        yield f"{len(sample.tokens):,} of {total:,} tokens were scored again. {chosen}."
