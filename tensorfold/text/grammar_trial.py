"""Compiles a grammar in a process of its own first. Some overflow llguidance's stack, and some take minutes."""

import signal
import subprocess
import sys
import threading

from tensorfold.confinement import confine_this_process
from tensorfold.text.slow_work import SlowWork, is_allowed, require_allowed

QUICK_CPU_S = 0.2
CPU_LIMIT_S = 5
MEMORY_LIMIT_BYTES = 320 << 20  # since the leader then takes as much
STACK_BYTES = 1 << 20  # half of the least that the leader's threads get


def is_safe_to_compile(grammar: str) -> bool:
    """Not whether it is valid."""
    return run_trial(__name__, grammar).returncode == 0


def run_trial(module: str, grammar: str) -> subprocess.CompletedProcess[bytes]:
    """The module's main is to start with `begin_trial`."""
    require_allowed(SlowWork.NEW_GRAMMAR)
    cpu_s = CPU_LIMIT_S if is_allowed(SlowWork.SLOW_GRAMMAR) else QUICK_CPU_S
    command = [sys.executable, "-P", "-m", module, str(cpu_s)]
    child = subprocess.run(command, input=grammar.encode(errors="replace"), capture_output=True)
    if child.returncode == -signal.SIGPROF:
        require_allowed(SlowWork.SLOW_GRAMMAR)
    return child


def begin_trial() -> str:
    """Puts this process under the limits, and returns the grammar."""
    confine_this_process(cpu_s=CPU_LIMIT_S, memory_bytes=MEMORY_LIMIT_BYTES, niceness=10)
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
    return sys.stdin.buffer.read().decode()


def _main() -> None:
    from llguidance import LLMatcher

    threading.stack_size(STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=[begin_trial()]).start()


if __name__ == "__main__":
    _main()
