import codecs
import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download

from tensorfold.errors import StartError
from tensorfold.text.dialect import Dialect
from tensorfold.text.tokenizer import Tokenizer
from tests.support.agents import QUESTION
from tests.support.checkpoints import REAL_TEXT, SMALL_MODEL, TEMPLATE


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def prompt_of(tokenizer):
    return Dialect(tokenizer).render([QUESTION], [], {})


def test_the_default_model_is_tokenized_as_its_file_says():
    folder = Path(snapshot_download(SMALL_MODEL, allow_patterns=["*.json"]))
    ours, theirs = Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert len(ours.encode("a\n\n1")) == 3
    for text in ("a\n\n1", "x =  12", REAL_TEXT):
        assert ours.encode(text) == theirs.encode(text).ids


def test_the_config_adds_tokens_and_names(folder):
    added = {"400": {"content": "<|turn|>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added, "eos_token": "<|turn|>"}))
    tokenizer = Tokenizer(folder)
    assert (tokenizer.encode("<|turn|>"), tokenizer.end_token, tokenizer.is_special(400)) == ([400], 400, True)


def test_names_that_the_config_leaves_to_its_class_are_kept(folder):
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.add_special_tokens(["<|endoftext|>"])
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    tokenizer = Tokenizer(folder)
    assert (tokenizer.end_token, tokenizer.known_tokens) == (400, 401)


def test_a_byte_order_mark_changes_nothing(folder, tiny_model):
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    marked, plain = Tokenizer(folder), Tokenizer(tiny_model)
    assert (prompt_of(marked), marked.vocabulary, marked.end_token) == (prompt_of(plain), plain.vocabulary, 0)


@pytest.fixture
def older_folder(folder):
    """With vocab.json and merges.txt in place of tokenizer.json."""
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|end|>")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer", **names}))
    return folder


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_vocabulary_and_merges_give_the_same_tokens(older_folder, tiny_model, mark):
    for path in (older_folder / "vocab.json", older_folder / "merges.txt"):
        path.write_bytes(mark + path.read_bytes())
    reference = tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    assert Tokenizer(older_folder).encode(REAL_TEXT) == reference.encode(REAL_TEXT).ids


def test_a_vocabulary_without_its_merges_is_refused_by_name(older_folder):
    (older_folder / "merges.txt").unlink()
    with pytest.raises(StartError, match=r"merges\.txt"):
        Tokenizer(older_folder)


def test_a_vocabulary_with_no_rules_for_splitting_text_is_refused(older_folder):
    (older_folder / "tokenizer_config.json").write_text("{}")
    with pytest.raises(StartError, match=r"Save the model's tokenizer\.json"):
        Tokenizer(older_folder)


def test_a_template_that_only_a_processors_file_has_is_used(folder, tiny_model):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert prompt_of(Tokenizer(folder)) == prompt_of(Tokenizer(tiny_model))


def test_tekken_alone_is_refused_by_name(tmp_path):
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(StartError, match=r"only tekken\.json"):
        Tokenizer(tmp_path)
