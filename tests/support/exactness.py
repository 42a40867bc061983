import pytest

from tests.support.checkpoints import LARGER_MODEL, SMALL_MODEL

real_models = pytest.mark.parametrize("model", [SMALL_MODEL, LARGER_MODEL], ids=["135M", "360M"])


def bits(reply):
    return (
        reply.token_ids,
        reply.text,
        [value.hex() for value in reply.prompt_logprobs + reply.logprobs],
        [[(token, value.hex()) for token, value in top] for top in reply.top_logprobs],
    )
