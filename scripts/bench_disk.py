"""Times a 4K-token conversation cold, from disk after a restart, and after its files are damaged."""

import os
import random
import tempfile
from pathlib import Path

from servers import TFRANK, serving

from tensorfold.probe.client import TimedReply
from tensorfold.probe.loads import filler


def main() -> None:
    prompt = filler(4096, random.Random())

    def ask_a_new_server(case: str) -> TimedReply:
        with serving(TFRANK, "launch", "--tp", "2", "--cache-dir", folder) as client:
            reply = client.complete(prompt, 16, temperature=1, seed=1, logprobs=0)
        print(f"| {case} | {reply.cached_tokens} | {reply.first_token_s:.3f} |", flush=True)
        os.sync()
        for path in files():  # so that the next server reads the disk itself
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return reply

    def files() -> list[Path]:
        return [path for path in Path(folder).rglob("*") if path.is_file()]

    with tempfile.TemporaryDirectory() as folder:
        print("| Start | Cached tokens | First token, s |\n|---|---|---|")
        replies = [ask_a_new_server("Cold"), ask_a_new_server("From disk")]
        for path in random.sample(files(), 20):
            os.truncate(path, random.randrange(path.stat().st_size))
        replies.append(ask_a_new_server("With 20 files cut short"))
    assert len({(reply.tensorfold["token_sha256"], *reply.logprobs) for reply in replies}) == 1, "the bits differ"


if __name__ == "__main__":
    main()
