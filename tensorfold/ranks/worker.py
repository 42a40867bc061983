"""A rank process. It decides nothing: it loads what it is assigned and runs the steps it is sent."""

import os
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import TypeVar

import msgspec
import zmq

from tensorfold.backends.cpu.backend import ACTIVATION_BYTES
from tensorfold.backends.device import machine_id
from tensorfold.errors import TensorFoldError
from tensorfold.models.checkpoint import Checkpoint
from tensorfold.models.families import load_model
from tensorfold.models.layers import Shard
from tensorfold.models.shares import Layout
from tensorfold.ranks import messages
from tensorfold.ranks.fingerprint import Fingerprint
from tensorfold.ranks.hardware import claim
from tensorfold.ranks.heat import READING_INTERVAL_S, HeatGuard
from tensorfold.ranks.runner import Runner, largest_piece_values
from tensorfold.ranks.step import TARGET, Outcome, Step
from tensorfold.ranks.step_rules import StepRules
from tensorfold.transport.meeting import Meeting

GATHER_TIMEOUT_S = 30
WORKING_INTERVAL_S = 1

OrderT = TypeVar("OrderT")


class LeaderLink:
    def __init__(self, invitation: messages.Invitation) -> None:
        self._socket = zmq.Context().socket(zmq.DEALER)
        self._socket.setsockopt_string(zmq.ROUTING_ID, invitation.identity)
        self._socket.connect(invitation.address)
        self._quiet_since_s = time.monotonic()

    def send(self, report: messages.Report) -> None:
        self._socket.send(messages.encode(report))

    def still_working(self, weight_bytes: int = 0) -> None:
        if time.monotonic() - self._quiet_since_s >= WORKING_INTERVAL_S:
            self._quiet_since_s = time.monotonic()
            self.send(messages.Working(weight_bytes))

    def share(self, note: bytes) -> list[bytes]:
        self.send(messages.Share(note))
        return self.expect(messages.Shared).notes

    def has_order_within(self, seconds: float) -> bool:
        return bool(self._socket.poll(int(seconds * 1000)))

    def expect(self, kind: type[OrderT]) -> OrderT:
        # No deadline: an idle rank waits for as long as its leader lives.
        order = messages.decode_order(self._socket.recv())
        self._quiet_since_s = time.monotonic()
        if not isinstance(order, kind):
            raise TensorFoldError(f"the leader sent {type(order).__name__} when {kind.__name__} was due")
        return order


def serve(link: LeaderLink) -> None:
    link.send(messages.Hello(machine_id(), tuple(sorted(os.sched_getaffinity(0)))))
    hardware = claim(link.expect(messages.Survey))
    link.send(messages.Surveyed(hardware.device, hardware.threads))

    assigned = link.expect(messages.Assign)
    capacity, shares = assigned.capacity, assigned.shares
    fingerprint = Fingerprint.of_this_process(assigned.models, shares, capacity, hardware.device)
    link.send(messages.Joined(fingerprint))

    link.expect(messages.Load)
    checkpoints = [Checkpoint.in_folder(Path(model.folder)) for model in assigned.models]
    piece_values = max(largest_piece_values(model.spec, shares, capacity) for model in assigned.models)
    meeting = Meeting(assigned.rank, len(shares), link.share, piece_values * ACTIVATION_BYTES, GATHER_TIMEOUT_S)
    backend = hardware.open_backend(assigned.transport, meeting, checkpoints[TARGET].dtypes, link.still_working)
    models = []
    for model, checkpoint in zip(assigned.models, checkpoints, strict=True):
        layout = Layout.of(model.spec, shares)
        shard = Shard(model.spec, layout, checkpoint, backend, lambda: link.still_working(backend.weight_bytes))
        models.append((shard, load_model(shard)))
    runners = [Runner(*model, capacity, assigned.pages, assigned.known_tokens) for model in models]
    link.send(messages.Loaded(backend.weight_bytes))

    vocab_sizes = [model.spec.vocab_size for model in assigned.models]
    rules = StepRules(assigned.epoch, fingerprint.layout_digest, capacity, assigned.pages, vocab_sizes)
    heat = HeatGuard(hardware.temperature_c)
    while True:
        if heat.has_changed():
            link.send(messages.Heat(heat.too_hot))
        if heat.too_hot and not link.has_order_within(READING_INTERVAL_S):
            continue
        step = link.expect(Step)
        rules.accept(step)
        picks = runners[step.model].run(step.parts)
        if assigned.rank == 0:
            link.send(messages.Done(step.sequence, Outcome(picks)))


def _exit_with_the_leader() -> None:
    """The leader holds our standard input open, and the kernel closes it however the leader ends."""
    sys.stdin.buffer.read()
    os._exit(0)


def main() -> None:
    line = sys.stdin.buffer.readline()
    if not line:
        return
    lifeline = threading.Thread(target=_exit_with_the_leader)
    lifeline.start()
    link = LeaderLink(msgspec.json.decode(line, type=messages.Invitation))
    try:
        serve(link)
    except (TensorFoldError, OSError) as error:
        link.send(messages.Failed(str(error)))
    except Exception as error:
        traceback.print_exc()
        link.send(messages.Failed(repr(error)))
    lifeline.join()  # staying keeps the report ahead of the news of our exit


if __name__ == "__main__":
    main()
