"""The leader's side of the ranks: bringing them up together, and running steps on them."""

import logging
import math
import os
import secrets
import time
from dataclasses import dataclass
from typing import TypeVar

import zmq

from tensorfold.backends.device import Device
from tensorfold.errors import TensorFoldError
from tensorfold.models.spec import ModelFiles
from tensorfold.ranks import messages
from tensorfold.ranks.fingerprint import Fingerprint
from tensorfold.ranks.local import LocalRank
from tensorfold.ranks.step import Capacity, Outcome, Part, Step

log = logging.getLogger(__name__)

# Busy ranks report each second, so this catches stuck work and leaves slow work alone. It is longer
# than a gather's timeout, whose error can name the rank that is stuck.
SILENCE_TIMEOUT_S = 60

ReportT = TypeVar("ReportT")


class RankLost(TensorFoldError):
    """A rank exited, failed or fell silent. The group can't run another step."""


@dataclass
class Member:
    process: LocalRank
    identity: bytes
    state: str = "starting"
    device: Device | None = None
    threads: int = 0
    weight_bytes: int = 0
    too_hot: bool = False


class RankGroup:
    """One thread drives a group. Others may only read `members` and call `kill`."""

    def __init__(self, ranks: int) -> None:
        self._epoch = secrets.randbits(32)
        self._steps_started = self._steps_finished = 0
        self._layout_digest = ""
        self._notes: dict[bytes, bytes] = {}  # of the round of Share in progress, by identity
        self.transport: str | None = None
        self.members: list[Member] = []

        # An abstract socket, so that no file outlives us.
        address = f"ipc://@tensorfold-{secrets.token_hex(8)}"
        self._socket = zmq.Context().socket(zmq.ROUTER)
        self._socket.bind(address)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        try:
            for rank in range(ranks):
                identity = secrets.token_hex(16)
                self.members.append(Member(LocalRank(rank, messages.Invitation(address, identity)), identity.encode()))
                self._poller.register(self.members[-1].process.output_fd, zmq.POLLIN)
        except BaseException:
            self.close()
            raise
        self._by_identity = {member.identity: member for member in self.members}

    @property
    def too_hot(self) -> bool:
        return any(member.too_hot for member in self.members)

    def survey(self, device: str, threads: int | None) -> list[Device]:
        """Has each rank claim its share of its host."""
        hellos = self._collect(messages.Hello, self.members)
        for rank, (member, hello) in enumerate(zip(self.members, hellos, strict=True)):
            self._send(messages.Survey(device, threads, hellos[:rank].count(hello), hellos.count(hello)), [member])
        reports = self._collect(messages.Surveyed, self.members)
        for member, report in zip(self.members, reports, strict=True):
            member.device, member.threads = report.device, report.threads
        return [report.device for report in reports]

    def join(
        self,
        models: list[ModelFiles],
        shares: tuple[float, ...],
        capacity: Capacity,
        pages: int,
        known_tokens: int,
        transport: str,
    ) -> None:
        """Assigns the shards, and checks that every rank sees what the leader sees."""
        assert self.members[0].device is not None
        fingerprint = Fingerprint.of_this_process(models, shares, capacity, self.members[0].device)
        self._layout_digest, self.transport = fingerprint.layout_digest, transport
        for rank, member in enumerate(self.members):
            assignment = messages.Assign(rank, self._epoch, models, shares, capacity, pages, known_tokens, transport)
            self._send(assignment, [member])
        for member, joined in zip(self.members, self._collect(messages.Joined, self.members), strict=True):
            fingerprint.require_same(joined.fingerprint, member.process.name)
            member.state = "loading"

    def load(self) -> None:
        self._send(messages.Load(), self.members)
        for member, loaded in zip(self.members, self._collect(messages.Loaded, self.members), strict=True):
            assert member.device is not None
            member.state, member.weight_bytes = "ready", loaded.weight_bytes
            threads = f", {member.threads} {'thread' if member.threads == 1 else 'threads'}"
            hardware = member.device.name + (threads if member.device.backend == "cpu" else "")
            log.info("%s holds %.0f MiB of weights (%s)", member.process.name, loaded.weight_bytes / 2**20, hardware)

    def start_step(self, model: int, parts: list[Part]) -> None:
        self._send(Step(self._epoch, self._steps_started, self._layout_digest, model, parts), self.members)
        self._steps_started += 1

    def finish_step(self) -> Outcome:
        [done] = self._collect(messages.Done, self.members[:1])
        if done.sequence != self._steps_finished:
            raise self._lose(self.members[0], f"answered step {done.sequence} when {self._steps_finished} was due")
        self._steps_finished += 1
        return done.outcome

    def idle_until_readable(self, fd: int) -> None:
        """Sleeps, and still notices a rank that ends. It also wakes when the ranks have cooled."""
        too_hot = self.too_hot
        self._poller.register(fd, zmq.POLLIN)
        try:
            while self.too_hot == too_hot and fd not in (ready := dict(self._poller.poll())):
                self._read(ready)
        finally:
            self._poller.unregister(fd)

    def kill(self) -> None:
        for member in self.members:
            member.process.kill()

    def close(self) -> None:
        for member in self.members:
            member.process.close()
            if member.state != "lost":
                member.state = "stopped"
        self._socket.context.destroy(linger=0)

    def _send(self, order: messages.Order, members: list[Member]) -> None:
        payload = messages.encode(order)
        for member in members:
            self._socket.send(member.identity, zmq.SNDMORE)
            self._socket.send(payload)

    def _collect(self, kind: type[ReportT], members: list[Member]) -> list[ReportT]:
        reports: dict[bytes, ReportT] = {}
        deadline_s = time.monotonic() + SILENCE_TIMEOUT_S
        while awaited := [member for member in members if member.identity not in reports]:
            ready = dict(self._poller.poll(max(0, math.ceil((deadline_s - time.monotonic()) * 1000))))
            if not ready:
                raise self._lose(awaited[0], f"made no progress for {SILENCE_TIMEOUT_S} s")
            if heard := self._read(ready):
                member, report = heard
                deadline_s = time.monotonic() + SILENCE_TIMEOUT_S
                if isinstance(report, kind):
                    reports[member.identity] = report
        return [reports[member.identity] for member in members]

    def _read(self, ready: dict[object, int]) -> tuple[Member, messages.Report] | None:
        for member in self.members:
            if member.process.output_fd in ready:
                self._relay_output(member)
        if self._socket not in ready:
            return None
        identity, *frames = self._socket.recv_multipart()
        if identity not in self._by_identity:
            return None
        member, report = self._by_identity[identity], messages.decode_report(frames[0])
        if isinstance(report, messages.Failed):
            raise self._lose(member, f"failed: {report.reason}")
        if isinstance(report, messages.Working) and report.weight_bytes:
            log.info("%s has loaded %.0f MiB", member.process.name, report.weight_bytes / 2**20)
        if isinstance(report, messages.Heat):
            member.too_hot = report.too_hot
            news = "is too hot, so prompts wait" if report.too_hot else "has cooled down"
            log.warning("%s %s", member.process.name, news)
        if isinstance(report, messages.Share):
            self._notes[identity] = report.note
            if len(self._notes) == len(self.members):
                self._send(messages.Shared([self._notes.pop(each.identity) for each in self.members]), self.members)
        return member, report

    def _relay_output(self, member: Member) -> None:
        output = os.read(member.process.output_fd, 1 << 16)
        if not output:
            raise self._lose(member, member.process.describe_exit())
        for line in output.decode(errors="replace").splitlines():
            log.warning("[%s] %s", member.process.name, line)

    @staticmethod
    def _lose(member: Member, what_happened: str) -> RankLost:
        member.state = "lost"
        return RankLost(f"{member.process.name} {what_happened}")
