"""The depth rule: how many drafts each stream gets, from how often they land and what rows cost."""

import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tensorfold.lanes.costs import StepCosts
from tensorfold.lanes.drafts.source import DraftSource
from tensorfold.lanes.job import Job

PRIORS = (0.85, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5)
RATE = 0.08  # a faster one gives up after a few unlucky rounds, and is slow to return
MARGIN = 1.05  # by which drafting must beat plain decoding
FIRST_PROBE_ROUNDS, LAST_PROBE_ROUNDS = 8, 128
PROBE_ALLOWANCE = 0.015  # of plain decoding's time, on top of what drafts have saved


@dataclass
class Odds:
    """One stream's record with one source."""

    chances: list[float] = field(default_factory=lambda: list(PRIORS))  # at each depth, once it is reached
    plain_rounds: int = 0
    probe_after_rounds: int = FIRST_PROBE_ROUNDS
    credit_s: float = 0.0  # what probes may spend

    def learn(self, drafted: int, accepted: int) -> None:
        for depth in range(min(drafted, accepted + 1)):
            self.chances[depth] += RATE * ((depth < accepted) - self.chances[depth])


class Order(NamedTuple):
    source: DraftSource
    depth: int


class _Bid(NamedTuple):
    source: DraftSource
    odds: Odds
    landings: list[float]  # the chance that each draft lands, and all before it


class DepthRule:
    def __init__(self, sources: Sequence[DraftSource], costs: StepCosts) -> None:
        self._sources, self._costs = sources, costs
        self._odds: WeakKeyDictionary[Job, dict[DraftSource, Odds]] = WeakKeyDictionary()
        self._plain_s = self._extra_s_a_draft = 0.0  # of the round last chosen

    def choose(self, streams: list[Job]) -> dict[Job, Order]:
        bids = {job: offers for job in streams if job.drafts and (offers := self._bids(job))}
        best_bids = {
            job: max(offers, key=self._rate_alone) if offers[1:] else offers[0] for job, offers in bids.items()
        }
        self._plain_s = self._costs.seconds(len(streams))
        orders = self._share_rows(best_bids, len(streams))
        for job, offers in bids.items():
            for bid in offers:
                if job not in orders:
                    if self._probes(job, bid, len(streams)):
                        orders[job] = Order(bid.source, 1)
                elif orders[job].source is bid.source:
                    bid.odds.plain_rounds, bid.odds.probe_after_rounds = 0, FIRST_PROBE_ROUNDS
        return orders

    def learn(self, job: Job, source: DraftSource, drafted: int, accepted: int) -> None:
        odds = self._odds[job][source]
        odds.learn(drafted, accepted)
        odds.credit_s = max(0.0, odds.credit_s + accepted * self._plain_s - drafted * self._extra_s_a_draft)

    def _bids(self, job: Job) -> list[_Bid]:
        if job not in self._odds:
            self._odds[job] = {source: Odds() for source in self._sources}
        room = job.max_length - len(job.tokens) - 1
        return [
            _Bid(source, odds, list(itertools.accumulate(odds.chances[:depth], operator.mul)))
            for source, odds in self._odds[job].items()
            if (depth := min(room, source.offer(job))) > 0
        ]

    def _rate_alone(self, bid: _Bid) -> float:
        return max(
            (1 + gain) / (self._costs.seconds(1 + depth) + depth * bid.source.depth_cost_s(1))
            for depth, gain in enumerate(itertools.accumulate(bid.landings), 1)
        )

    def _share_rows(self, bids: dict[Job, _Bid], streams: int) -> dict[Job, Order]:
        """Gives each further row to the stream where it is likeliest to land, and stops at the best rate."""
        rows = [(landing, depth, job) for job, bid in bids.items() for depth, landing in enumerate(bid.landings, 1)]
        rows.sort(key=lambda row: -row[0])
        best_rate, best_count, best_s = MARGIN * streams / self._plain_s, 0, self._plain_s
        tokens, drafting_s = float(streams), 0.0
        streams_at: Counter[tuple[DraftSource, int]] = Counter()
        for count, (landing, depth, job) in enumerate(rows, 1):
            source = bids[job].source
            others = streams_at[source, depth]
            streams_at[source, depth] += 1
            drafting_s += source.depth_cost_s(others + 1) - source.depth_cost_s(others)
            tokens += landing
            round_s = self._costs.seconds(streams + count) + drafting_s
            if tokens / round_s > best_rate:
                best_rate, best_count, best_s = tokens / round_s, count, round_s
        self._extra_s_a_draft = (best_s - self._plain_s) / max(1, best_count) * streams
        return {job: Order(bids[job].source, depth) for _, depth, job in rows[:best_count]}

    def _probes(self, job: Job, bid: _Bid, streams: int) -> bool:
        """While plain decoding wins, one draft now and then shows whether it still should."""
        odds = bid.odds
        odds.plain_rounds += 1
        odds.credit_s += PROBE_ALLOWANCE * self._plain_s
        if odds.plain_rounds <= odds.probe_after_rounds:
            return False
        verify_s = self._costs.seconds(streams + 1) - self._plain_s
        cost_s = streams * (bid.source.start_cost_s(job) + bid.source.depth_cost_s(1) + verify_s)  # every stream waits
        if cost_s > odds.credit_s:
            return False
        odds.credit_s -= cost_s
        odds.plain_rounds, odds.probe_after_rounds = 0, min(LAST_PROBE_ROUNDS, 2 * odds.probe_after_rounds)
        return True
