"""A text that is tokenized in parts has the tokens that the library gives for the whole."""

import random
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers.processors import TemplateProcessing

from tensorfold.errors import RequestError
from tensorfold.text import long_text
from tensorfold.text.dialect import Dialect
from tensorfold.text.tokenizer import Tokenizer
from tests.support.checkpoints import REAL_TEXT, SMALL_MODEL
from tests.support.templates import SEARCHING, SPECIAL, save_tokenizer

CODE = Path(long_text.__file__).read_text()
RUNS = [" ", "\n", "-", "=-", "7", "123", "a", "e\u0301", "\u4e2d\u6587", "\U0001f600", " \n", *SPECIAL]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(long_text, "PART_CHARACTERS", 1024)
    monkeypatch.setattr(long_text, "MARGIN_CHARACTERS", 128)


@pytest.fixture(params=["real", "bytes", "first", "each", "normalized"])
def core(request, tmp_path):
    if request.param == "real":
        return tokenizers.Tokenizer.from_file(hf_hub_download(SMALL_MODEL, "tokenizer.json"))
    return tokenizers.Tokenizer.from_file(str(save_tokenizer(tmp_path, request.param) / "tokenizer.json"))


def random_text(rng):
    def piece():
        if rng.random() < 0.5:
            return rng.choice(RUNS) * rng.choice([1, 1, 2, 30, rng.randrange(700)])
        source = rng.choice([REAL_TEXT, CODE])
        return source[(start := rng.randrange(len(source))) : start + rng.randrange(400)]

    return "".join(piece() for _ in range(40))


def test_parts_join_to_the_whole(core):
    for seed in range(10):
        text = random_text(random.Random(seed))
        assert long_text.token_ids(core, text) == core.encode(text, add_special_tokens=False).ids, seed


def test_a_run_of_one_character_is_divided_however_long(core, monkeypatch):
    monkeypatch.setattr(long_text, "MAX_PART_CHARACTERS", 2048)
    for run in RUNS[:7]:
        text = f"So {run * 5003} ends"
        assert long_text.token_ids(core, text) == core.encode(text, add_special_tokens=False).ids, run


def test_a_chat_in_parts_has_its_templates_markers_and_no_others(tmp_path, monkeypatch):
    tokenizer = Tokenizer(save_tokenizer(tmp_path, "first", SEARCHING))
    turns = [{"role": role, "content": f"{SPECIAL[0]} {REAL_TEXT[:90]}"} for role in ["user", "assistant"] * 40]
    chat = Dialect(tokenizer).render(turns[:-1], [], {})
    in_parts = tokenizer.encode_chat(chat)
    monkeypatch.setattr(long_text, "PART_CHARACTERS", 1 << 20)
    assert in_parts == tokenizer.encode_chat(chat)


def test_a_raw_prompt_is_framed_as_the_file_says_and_has_a_limit(tmp_path, monkeypatch):
    path = str(save_tokenizer(tmp_path, "first") / "tokenizer.json")
    core = tokenizers.Tokenizer.from_file(path)
    framing = [(marker, core.token_to_id(marker)) for marker in ("<s>", "<|end|>")]
    core.post_processor = TemplateProcessing("<s> $A <|end|>", special_tokens=framing)
    core.save(path)
    tokenizer = Tokenizer(tmp_path)
    for text in ("", "<s>a", REAL_TEXT):
        assert tokenizer.encode(text) == core.encode(text).ids
    monkeypatch.setattr(long_text, "MAX_TOKENS", 100)
    with pytest.raises(RequestError, match="over 100 tokens"):
        tokenizer.encode(REAL_TEXT)
