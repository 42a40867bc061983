"""Times the CUDA backend on a generated Llama checkpoint, beside this GPU's limits and transformers."""

import argparse
import gc
import tempfile
from typing import Any

import torch
import transformers
from meter import Meter
from tokenizers import Tokenizer, models

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
TOY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 16}
DECODE_TARGET, PROMPT_TARGET = 0.75, 0.70


def save_checkpoint(meter: Meter, folder: str) -> tuple[int, int]:
    """Returns its parameters in the layers and in the head."""
    model = random_model(meter)
    model.save_pretrained(folder, max_shard_size="4GB")
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(meter.config.vocab_size)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return sum(parameter.numel() for parameter in model.model.layers.parameters()), model.lm_head.weight.numel()


def random_model(meter: Meter) -> Any:
    with torch.device(meter.place):
        return transformers.AutoModelForCausalLM.from_config(meter.config, dtype=meter.dtype).eval()


def rates_of_transformers(meter: Meter) -> dict[str, float]:
    model = random_model(meter)

    def generate(streams: int, prompt_tokens: int, reply_tokens: int) -> Any:
        prompts = torch.tensor([meter.prompt(prompt_tokens) for _ in range(streams)], device=meter.place)
        lengths = {"min_new_tokens": reply_tokens, "max_new_tokens": reply_tokens}
        return model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths)

    return meter.rates(generate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="try this script in the PTX emulator")
    toy = parser.parse_args().toy
    meter = Meter(transformers.LlamaConfig(**(TOY if toy else LLAMA_8B)), "cuda", toy=toy)
    meter.repeats = min(meter.repeats, 3)  # on a GB10, one reply takes about 10 s
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    bytes_per_second, flops_per_second = meter.bytes_per_second(), meter.flops_per_second()
    name = torch.cuda.get_device_name() if meter.place == "cuda" else "The emulator"
    print(f"- {name}: {bytes_per_second / 1e9:.0f} GB/s, cuBLAS {flops_per_second / 1e12:.0f} TFLOP/s")
    with tempfile.TemporaryDirectory() as folder:
        layer_parameters, head_parameters = save_checkpoint(meter, folder)
        gc.collect()
        torch.cuda.empty_cache()
        with meter.engine(folder) as engine:
            ours = meter.rates_of(engine)

    print("- Tokens a second:", ", ".join(f"{load.lower()} {rate:.1f}" for load, rate in ours.items()))
    decode_share = ours["One stream"] * (layer_parameters + head_parameters) * 2 / bytes_per_second
    attention_flops = 2 * meter.prompt_tokens * meter.config.hidden_size * meter.config.num_hidden_layers  # causal
    prompt_share = ours["A prompt"] * (2 * layer_parameters + attention_flops) / flops_per_second
    print(f"- One stream reads its weights at {decode_share:.0%} of bandwidth. The target is {DECODE_TARGET:.0%}.")
    print(
        f"- A prompt of {meter.prompt_tokens} runs at {prompt_share:.0%} of cuBLAS. The target is {PROMPT_TARGET:.0%}."
    )

    theirs = rates_of_transformers(meter)  # last, so that running out of time costs none of ours
    print("\n| Load | tfrank, tokens/s | transformers, tokens/s |\n|---|---|---|")
    for load in ours:
        print(f"| {load} | {ours[load]:.1f} | {theirs[load]:.1f} |")


if __name__ == "__main__":
    main()
