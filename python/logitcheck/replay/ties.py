"""Finding out which experts actual picked where it does not show that, as in a fused kernel.

It is an experiment. The reference takes the runner-up for a token that is wrong and nearly tied, and that
choice is kept only if the token then agrees.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from logitcheck.replay.outcome import Replay
from logitcheck.replay.points import Key, Plan, Point

_TIE_WIDTH = 32  # in least floors. It only bounds the search: a choice that is kept is judged as any other
_MOST_TRIALS = 48


def with_hidden_choices(replay: Replay, trial: Callable[[Plan, Replay], Replay | None]) -> Plan | None:
    """The replay's plan with the choices that explain its errors, if there are any."""
    best, tried = replay, set[tuple[Key, int, int]]()
    for _ in range(_MOST_TRIALS):
        proposed = {}
        for call_points in _open_selections(best):
            # Within one router, one exchange a token at a time, so that its effect can be told.
            busy: set[int] = set()
            for point, wrong in call_points:
                assert point.selection is not None
                rows = best.run.plan.choices.get(point.key, point.selection.rows).clone()
                for rank, (other, shortfalls) in enumerate(point.selection.runners_up()):
                    is_tied = shortfalls <= _TIE_WIDTH * best.noise.precision.coarsest_floor
                    for row in map(int, np.flatnonzero(is_tied & wrong)):
                        if row not in busy and (point.key, row, rank) not in tried:
                            tried.add((point.key, row, rank))
                            busy.add(row)
                            rows[row], proposed[point.key] = other[row], rows
        plan = best.run.plan
        if not proposed or not (result := trial(replace(plan, choices={**plan.choices, **proposed}), replay)):
            break
        kept = {}
        for key, rows in proposed.items():
            point = best.run.points[key]
            assert point.selection is not None
            helps = _right_counts(result, key) > _right_counts(best, key)
            before = plan.choices.get(key, point.selection.rows)
            if not torch.equal(
                before, after := rows.where(torch.from_numpy(helps)[:, None].to(rows.device), before)
            ):
                kept[key] = after
        if kept:
            best = trial(replace(plan, choices={**plan.choices, **kept}), replay) or best
    return None if best is replay else best.run.plan


def _open_selections(replay: Replay) -> Iterator[list[tuple[Point, np.ndarray]]]:
    """For each router whose choice is hidden, its selections with the tokens that are wrong behind them."""
    hidden = [one for one in replay.points if one.selection and one.is_per_token and not one.counterpart]
    hidden = [one for one in hidden if not replay.run.searches[one.step].namesake(one.site, one.shape)]
    is_on_track = True  # once a token matches nothing any more, later routers cannot be judged
    for call in dict.fromkeys((point.step, point.call) for point in hidden) if replay.failures else ():
        points = [point for point in hidden if (point.step, point.call) == call]
        behind = _behind(replay, points[0].key)
        wrong = np.zeros(points[0].shape[0], bool)
        for point in behind:
            if point.key in replay.scores and not replay.agrees(point):
                wrong |= replay.scores[point.key].is_wrong
        is_lost = bool(behind) and not any(point.key in replay.scores for point in behind[len(behind) // 2 :])
        if is_on_track:
            yield [(point, wrong | is_lost) for point in points]
        is_on_track = is_on_track and not is_lost


def _behind(replay: Replay, key: Key) -> list[Point]:
    """The tensors with a row for each token, from a selection up to the next router or the end."""
    start, found = replay.run.points[key], []
    for point in replay.points[replay.index[start] + 1 :]:
        if (
            point.step != start.step
            or point.site.is_gradient
            or (point.selection and point.call is not start.call)
        ):
            break
        if point.is_per_token and not point.first and point.kind in ("tokens", "logits"):
            found.append(point)
    return found


def _right_counts(replay: Replay, key: Key) -> np.ndarray:
    counts = np.zeros(replay.run.points[key].shape[0])
    for point in _behind(replay, key):
        if point.key in replay.scores:
            counts += ~replay.scores[point.key].is_wrong
    return counts
