"""Compiles a grammar in a process of its own first. Some overflow llguidance's stack, and some take minutes."""

import subprocess
import sys
import threading

from tensorfold.confinement import confine_this_process

CPU_LIMIT_S = 5
MEMORY_LIMIT_BYTES = 2 << 30
STACK_BYTES = 1 << 20  # half of the least that the leader's threads get


def is_safe_to_compile(grammar: str) -> bool:
    """Not whether it is valid."""
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.run(command, input=grammar.encode(errors="replace"), capture_output=True).returncode == 0


def _main() -> None:
    from llguidance import LLMatcher

    confine_this_process(cpu_s=CPU_LIMIT_S, memory_bytes=MEMORY_LIMIT_BYTES, niceness=10)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()


if __name__ == "__main__":
    _main()
