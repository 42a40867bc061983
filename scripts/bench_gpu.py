"""Times the CUDA backend on a generated Llama checkpoint, beside this GPU's limits and transformers."""

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

from tensorfold import Engine

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
TOY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 16}
DECODE_TARGET, PROMPT_TARGET = 0.75, 0.70


class Bench:
    def __init__(self, toy: bool) -> None:
        self.config = transformers.LlamaConfig(**(TOY if toy else LLAMA_8B))
        self.place, self.dtype = ("cpu", torch.float16) if toy else ("cuda", torch.bfloat16)
        self.prompt_tokens, self.reply_tokens, self.repeats, self.lanes = (8, 4, 1, 2) if toy else (2048, 128, 5, 8)
        self._probe_bytes = 1 << 20 if toy else 4 << 30

    def seconds(self, work: Callable[[], object]) -> float:
        """The median, after one run to warm up."""
        timings_s = []
        for _ in range(self.repeats + 1):
            started_s = time.perf_counter()
            work()
            if self.place == "cuda":
                torch.cuda.synchronize()
            timings_s.append(time.perf_counter() - started_s)
        return statistics.median(timings_s[1:])

    def prompt(self, tokens: int) -> list[int]:
        return random.choices(range(self.config.vocab_size), k=tokens)

    def bytes_per_second(self) -> float:
        """The faster of a plain read and a copy."""
        source = torch.ones(self._probe_bytes // 4, device=self.place)
        target = torch.empty_like(source)
        return float(source.nbytes / min(self.seconds(source.sum), self.seconds(lambda: target.copy_(source)) / 2))

    def flops_per_second(self) -> float:
        """cuBLAS, on the MLP's product for one prompt."""
        shapes = (self.prompt_tokens, self.config.hidden_size), (self.config.intermediate_size, self.config.hidden_size)
        x, weights = (torch.randn(shape, dtype=self.dtype, device=self.place) for shape in shapes)
        return float(20 * 2 * len(x) * weights.numel() / self.seconds(lambda: [x @ weights.T for _ in range(20)]))

    def rates(self, generate: Callable[[int, int, int], object]) -> dict[str, float]:
        """`generate` takes the streams, and each one's prompt and reply tokens."""

        def decode_rate(streams: int) -> float:
            whole_s = self.seconds(lambda: generate(streams, 4, self.reply_tokens))
            return streams * (self.reply_tokens - 1) / (whole_s - self.seconds(lambda: generate(streams, 4, 1)))

        return {
            "One stream": decode_rate(1),
            f"{self.lanes} streams": decode_rate(self.lanes),
            "A prompt": self.prompt_tokens / self.seconds(lambda: generate(1, self.prompt_tokens, 1)),
        }

    def with_transformers(self, folder: str) -> tuple[dict[str, float], int, int]:
        """Saves the checkpoint. Also returns its parameters in the layers and in the head."""
        with torch.device(self.place):
            model = transformers.AutoModelForCausalLM.from_config(self.config, dtype=self.dtype).eval()
        model.save_pretrained(folder, max_shard_size="4GB")
        words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(self.config.vocab_size)}, "w0"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)

        def generate(streams: int, prompt_tokens: int, reply_tokens: int) -> Any:
            prompts = torch.tensor([self.prompt(prompt_tokens) for _ in range(streams)], device=self.place)
            lengths = {"min_new_tokens": reply_tokens, "max_new_tokens": reply_tokens}
            return model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths)

        layer_parameters = sum(parameter.numel() for parameter in model.model.layers.parameters())
        return self.rates(generate), layer_parameters, model.lm_head.weight.numel()

    def with_tensorfold(self, folder: str) -> dict[str, float]:
        sizes = {"parallel": self.lanes, "memory_gib": 2, "prompt_cache_gib": 0, "chunk": self.prompt_tokens}
        with Engine(folder, device="cuda", no_drafts=True, **sizes) as engine, ThreadPoolExecutor(self.lanes) as pool:

            def generate(streams: int, prompt_tokens: int, reply_tokens: int) -> Any:
                options = {"max_tokens": reply_tokens, "temperature": 0, "ignore_eos": True}
                prompts = [self.prompt(prompt_tokens) for _ in range(streams)]
                return list(pool.map(lambda prompt: engine.generate(prompt, **options), prompts))

            return self.rates(generate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="try this script in Triton's interpreter")
    bench = Bench(parser.parse_args().toy)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    bytes_per_second, flops_per_second = bench.bytes_per_second(), bench.flops_per_second()
    with tempfile.TemporaryDirectory() as folder:
        theirs, layer_parameters, head_parameters = bench.with_transformers(folder)
        gc.collect()
        torch.cuda.empty_cache()
        ours = bench.with_tensorfold(folder)

    name = torch.cuda.get_device_name() if bench.place == "cuda" else "The interpreter"
    print(f"{name}: {bytes_per_second / 1e9:.0f} GB/s, cuBLAS {flops_per_second / 1e12:.0f} TFLOP/s")
    print("| Load | tfrank, tokens/s | transformers, tokens/s |\n|---|---|---|")
    for load in ours:
        print(f"| {load} | {ours[load]:.1f} | {theirs[load]:.1f} |")
    decode_share = ours["One stream"] * (layer_parameters + head_parameters) * 2 / bytes_per_second
    attention_flops = 2 * bench.prompt_tokens * bench.config.hidden_size * bench.config.num_hidden_layers  # causal
    prompt_share = ours["A prompt"] * (2 * layer_parameters + attention_flops) / flops_per_second
    print(f"One stream reads its weights at {decode_share:.0%} of bandwidth. The target is {DECODE_TARGET:.0%}.")
    print(f"A prompt of {bench.prompt_tokens} runs at {prompt_share:.0%} of cuBLAS. The target is {PROMPT_TARGET:.0%}.")


if __name__ == "__main__":
    main()
