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

from tensorfold.backends.cpu.backend import CpuBackend, vector_path
from tensorfold.errors import TensorFoldError
from tensorfold.models.checkpoint import Checkpoint
from tensorfold.models.families import load_model
from tensorfold.models.layers import Shard
from tensorfold.models.shares import Layout
from tensorfold.ranks import messages
from tensorfold.ranks.fingerprint import Fingerprint
from tensorfold.ranks.runner import Runner
from tensorfold.ranks.step import Outcome, Step
from tensorfold.ranks.step_rules import StepRules
from tensorfold.transport import shm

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

    def expect(self, kind: type[OrderT]) -> OrderT:
        # No deadline: an idle rank waits for as long as its leader lives.
        order = messages.decode_order(self._socket.recv())
        self._quiet_since_s = time.monotonic()
        if not isinstance(order, kind):
            raise TensorFoldError(f"the leader sent {type(order).__name__} when {kind.__name__} was due")
        return order


def serve(link: LeaderLink) -> None:
    link.send(messages.Hello())
    assigned = link.expect(messages.Assign)
    capacity = assigned.capacity
    fingerprint = Fingerprint.of_this_process(assigned.models, assigned.shares, capacity)
    path = vector_path()
    link.send(messages.Joined(fingerprint, path))

    link.expect(messages.Load)
    if assigned.cpu.cores:
        os.sched_setaffinity(0, assigned.cpu.cores)
    exchange = shm.attach(assigned.gathers, assigned.rank, GATHER_TIMEOUT_S, assigned.cpu.spin_us)
    backend = CpuBackend(exchange, path, assigned.cpu.threads, assigned.cpu.spin_us, link.still_working)
    runners = []
    for model in assigned.models:
        layout, checkpoint = Layout.of(model.spec, assigned.shares), Checkpoint.in_folder(Path(model.folder))
        shard = Shard(model.spec, layout, checkpoint, backend, lambda: link.still_working(backend.weight_bytes))
        runners.append(Runner(shard, load_model(shard), capacity, assigned.pages, assigned.known_tokens))
    link.send(messages.Loaded(backend.weight_bytes))

    vocab_sizes = [model.spec.vocab_size for model in assigned.models]
    rules = StepRules(assigned.epoch, fingerprint.layout_digest, capacity, assigned.pages, vocab_sizes)
    while True:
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
