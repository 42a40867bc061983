"""The real test models, and small seeded checkpoints as transformers saves them."""

import functools
import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

ROOT = Path(__file__).parents[2]
REAL_TEXT = " ".join((ROOT / "LICENSE").read_text().split())
KNOWN_TOKENS = 400
END_TOKEN = 0
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>{{ speaker or 'assistant' }}\n{% endif %}"
)
# No size is a whole number of panels, and the embedding has more rows than the tokenizer.
SHAPE = {
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "vocab_size": 437,
    "max_position_embeddings": 1024,
}

transformers.logging.disable_progress_bar()


@functools.cache
def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=KNOWN_TOKENS,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([REAL_TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE)


def save_llama(folder, dtype=torch.bfloat16, max_shard_size="1GB", spread=0.15, family="llama", **config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **{**SHAPE, "eos_token_id": END_TOKEN, **config})
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # large enough that each one matters
            parameter.normal_(1.0 if "norm" in name else 0.0, spread)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, *, remove=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in remove}))


def reference_logprobs(model, tokens, dtype=torch.float32):
    """transformers' logprob of each token but the first."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    with torch.no_grad():
        logprobs = reference(torch.tensor([tokens])).logits[0, :-1].double().log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]].numpy()
