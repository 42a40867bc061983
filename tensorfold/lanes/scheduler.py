"""A round: one step with a row for every stream, and either prompt rows or drafts beside them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from tensorfold.backends.sampling import NO_TOKEN, Pick
from tensorfold.lanes.admission import Lanes
from tensorfold.lanes.costs import StepCosts
from tensorfold.lanes.drafts.depth import DepthRule
from tensorfold.lanes.drafts.source import DraftSource
from tensorfold.lanes.fill import Filler, FillRules
from tensorfold.lanes.job import FinishReason, Job, Progress
from tensorfold.lanes.stepper import Stepper
from tensorfold.ranks.step import TARGET, Part


@dataclass(frozen=True)
class Pace:
    prompt: StepCosts  # few of a prompt's rows reach the output head
    decode: StepCosts  # every row does


class Scheduler:
    """Add and remove jobs through `lanes`, between rounds."""

    def __init__(
        self, lanes: Lanes, stepper: Stepper, rules: FillRules, pace: Pace, sources: Sequence[DraftSource]
    ) -> None:
        self.lanes = lanes
        self._stepper, self._pace, self._sources = stepper, pace, sources
        self._filler = Filler(rules, pace.prompt, pace.decode)
        self._depth_rule = DepthRule(sources, pace.decode)

    @property
    def has_work(self) -> bool:
        return bool(self.lanes.running or self.lanes.waiting)

    def run_round(self) -> list[Progress]:
        started_s = self._stepper.clock_s()
        streams, prompt_rows = self._plan()
        drafts = {} if prompt_rows else self._draft(streams)
        parts = {job: self._part(job, 1, drafts[job][1] if job in drafts else []) for job in streams}
        parts |= {job: self._part(job, rows, []) for job, rows in prompt_rows.items()}
        if not parts:
            return []  # every lane that was chosen had to yield
        outcome = self._stepper.run(
            TARGET, list(parts.values()), self._pace.prompt if prompt_rows else self._pace.decode
        )

        unread, progress = iter(outcome.picks), []
        for job, part in parts.items():
            scores, draws = list(islice(unread, len(part.scored_tokens))), list(islice(unread, part.drawn_rows))
            if part.lane in outcome.unrestored_lanes:
                self.lanes.forfeit(job)
                continue
            if job.scoring:
                job.prompt_picks[part.position :] = scores
                job.scoring = part.end < len(job.tokens)
            if part.end < len(job.tokens):
                self.lanes.advance(job, part.end)
            else:
                progress.append(self._extend(job, part, draws, drafts[job][0] if job in drafts else None))

        if following := {job: rows for job, rows in prompt_rows.items() if job.drafts and job.lane is not None}:
            for source in self._sources:
                source.follow(following)
        self._filler.spent(self._stepper.clock_s() - started_s, had_streams=bool(streams))
        return progress

    def _plan(self) -> tuple[list[Job], dict[Job, int]]:
        """The lanes that decode and the prompts that fill, all with the pages that they need."""
        self.lanes.admit()
        fillers = {job: filler for job in self.lanes.running if (filler := self.lanes.follow(job))}
        ready = [job for job in self.lanes.running if job not in fillers]
        streams = [job for job in ready if job.decoding]
        prompt_rows = self._filler.choose([job for job in ready if not job.decoding], streams, fillers)
        for job, rows in (dict.fromkeys(streams, 1) | prompt_rows).items():
            self.lanes.grow(job, job.target.computed + rows)
        return (
            [job for job in streams if job.lane is not None],
            {job: rows for job, rows in prompt_rows.items() if job.lane is not None},
        )

    def _draft(self, streams: list[Job]) -> dict[Job, tuple[DraftSource, list[int]]]:
        depths: dict[DraftSource, dict[Job, int]] = {}
        for job, (source, wanted) in (self._depth_rule.choose(streams) if streams else {}).items():
            # Drafts take only spare pages: no lane yields for a guess.
            if depth := self.lanes.grow_if_possible(job, len(job.tokens) + wanted) - len(job.tokens):
                depths.setdefault(source, {})[job] = depth
        return {job: (source, tokens) for source in depths for job, tokens in source.draft(depths[source]).items()}

    def _part(self, job: Job, rows: int, drafts: list[int]) -> Part:
        start, end = job.target.computed, job.target.computed + rows
        drawn_rows = 1 + len(drafts) if end == len(job.tokens) < job.max_length else 0
        scored_tokens = job.tokens[start + 1 : end + 1] if job.scoring else None
        return job.next_part(job.target, job.tokens[start:end] + drafts, job.sampling, drawn_rows, scored_tokens)

    def _extend(self, job: Job, part: Part, draws: list[Pick], source: DraftSource | None) -> Progress:
        """Keeps draws up to the first that differs from its draft, or that ends the reply."""
        drafts = part.tokens[job.rows_left :]
        kept: list[Pick] = []
        reason: FinishReason | None = None
        for pick in draws:
            kept.append(pick)
            reason = "error" if pick.token == NO_TOKEN else "stop" if pick.token in job.end_tokens else None
            if reason or drafts[len(kept) - 1 : len(kept)] != [pick.token]:
                break
        job.tokens += [pick.token for pick in kept]
        self.lanes.advance(job, len(job.tokens) - bool(kept))  # the newest token's own row is still to run
        job.drafter.computed = min(job.drafter.computed, job.target.computed)
        if source is not None:
            job.drafted, job.accepted = job.drafted + len(drafts), job.accepted + len(kept) - 1
            self._depth_rule.learn(job, source, len(drafts), len(kept) - 1)

        if reason is None and len(job.tokens) >= job.max_length:
            reason = "length"
        if reason is not None:
            self.lanes.remove(job)
        return Progress(job, kept, reason)
