"""`cache_salt` and `cache_prompt: false` keep a prompt from those who would guess it."""

import pytest

from tensorfold import Engine
from tests.support.checkpoints import save_model

SECRET = list(range(10, 110))


@pytest.fixture(scope="module", params=["llama", "qwen3_5"])
def model(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), family=request.param)


def cached_tokens(engine, **options):
    return engine.generate(SECRET, max_tokens=20, temperature=0, **options).cached_tokens


def test_only_the_same_salt_finds_a_prompt_in_memory_or_on_disk(model, tmp_path):
    with Engine(model, threads=1, cache_dir=tmp_path) as engine:
        assert [cached_tokens(engine, cache_salt=salt) > 0 for salt in ("a", "b", "a")] == [False, False, True]
    with Engine(model, threads=1, cache_dir=tmp_path) as engine:
        assert [cached_tokens(engine, cache_salt=salt) > 0 for salt in (None, "c", "a")] == [False, False, True]


def test_a_prompt_that_is_not_to_be_cached_is_stored_nowhere_and_shared_with_nobody(model, tmp_path):
    with Engine(model, threads=1, cache_dir=tmp_path) as engine:
        cached_tokens(engine, cache_prompt=False)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    with Engine(model, threads=1) as engine:
        running = engine.stream(SECRET, cache_prompt=False, ignore_eos=True)
        next(running)
        assert cached_tokens(engine) == 0
