"""What `GET /status` says."""

import time
from typing import Any

from tensorfold.engine.generation import Generation
from tensorfold.engine.leader import Leader
from tensorfold.lanes.pages import PagePool
from tensorfold.ranks.member import Member


def status_of(leader: Leader) -> dict[str, Any]:
    formation, group = leader.formation, leader.group
    pool = formation.lanes.pool if formation else PagePool(0, None)
    state = "starting" if formation is None else "recovering" if leader.outage else "ready"
    return {
        "model": leader.model_name,
        "state": "stopped" if leader.inbox.closed_because else state,
        "max_model_len": formation.plan.context if formation else None,
        "ranks": [_rank(member, group.transport) for member in group.members] if group else [],
        "pages": {"total": pool.total, "free": pool.free, "cached": pool.cached, "live": pool.live},
        "requests": [_request(generation) for generation in leader.inbox.in_flight()],
    }


def _rank(member: Member, transport: str | None) -> dict[str, Any]:
    survey = member.survey
    return {
        "rank": member.rank,
        "host": member.process.host,
        "pid": member.pid,
        "device": survey and survey.device.backend,
        "transport": transport,
        "state": member.state,
        "address": survey and survey.network.address,
        "kernels": survey and survey.device.name,
        "threads": survey and survey.threads,
        "weight_bytes": member.weight_bytes,
    }


def _request(generation: Generation) -> dict[str, Any]:
    return {
        "id": generation.id,
        "state": "running" if any(choice.job.lane is not None for choice in generation.choices) else "queued",
        "prompt_tokens": generation.prompt_tokens,
        "cached_tokens": generation.cached_tokens,
        "completion_tokens": generation.completion_tokens,
        "age_s": round(time.monotonic() - generation.arrived_s, 3),
    }
