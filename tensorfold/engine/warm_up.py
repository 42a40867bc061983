"""Runs each kind of step once before any request does, and times it for the lane rules."""

import time
from collections.abc import Callable

from tensorfold.backends.sampling import Sampling
from tensorfold.lanes.costs import StepCosts
from tensorfold.lanes.scheduler import Pace
from tensorfold.ranks.group import RankGroup
from tensorfold.ranks.step import Capacity, Opening, Part

DECODE_ROWS = (1, 2, 4, 8, 16, 32)
PROMPT_ROWS = 48
REPEATS = 3
PATIENCE_S = 1  # for one row count: a slow model is timed only once


def time_steps(group: RankGroup, model: int, capacity: Capacity, announce: Callable[[str], None]) -> Pace:
    def fastest_s(rows: int, drawn_rows: int) -> float:
        part = Part(0, 0, [0] * rows, list(range(capacity.pages_for(rows))), Opening(Sampling()), drawn_rows=drawn_rows)
        timings_s: list[float] = []
        while len(timings_s) < REPEATS and sum(timings_s) < PATIENCE_S:
            started_s = time.monotonic()
            group.start_step(model, [part])
            group.finish_step()
            timings_s.append(time.monotonic() - started_s)
        return min(timings_s)

    prompt_rows = min(PROMPT_ROWS, capacity.window, capacity.solo_rows)
    announce("prompt steps")
    prompt_s = fastest_s(prompt_rows, 1)
    announce("decode and verify steps")
    decode_s = {rows: fastest_s(rows, rows) for rows in DECODE_ROWS if rows <= min(capacity.window, capacity.step_rows)}
    few_rows_s = {rows: seconds for rows, seconds in decode_s.items() if rows < prompt_rows / 4}
    return Pace(prompt=StepCosts(few_rows_s | {prompt_rows: prompt_s}), decode=StepCosts(decode_s))
