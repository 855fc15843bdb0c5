"""ringattn beside transformers (SDPA, last-token logits, all cores), on CPU or CUDA, in one run."""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.common import (
    SMOL,
    cold,
    dummy_model,
    in_turns,
    processor_of,
    seconds,
    show,
    token_seconds,
    tokens_of,
    yarn,
)
from ringattn import LLM
from ringattn.distributed.devices import core_count, pick_device
from ringattn.models.loader import random_weights
from ringattn.models.weights import tensor_shapes

DECODED = 32


class Transformers:
    """The same weights and RoPE values as an engine with these options."""

    def __init__(self, options, dtype):
        ours = processor_of(options).config
        self.device = pick_device(ours.options.device, 0)
        config = AutoConfig.from_pretrained(ours.checkpoint.folder)
        if ours.options.rope_parameters:
            config.rope_parameters = ours.arch.rope.values
            config.max_position_embeddings = ours.max_model_len
        settings = {"dtype": dtype, "attn_implementation": "sdpa"}
        if ours.options.load_format == "dummy":
            with self.device:
                self.model = AutoModelForCausalLM.from_config(config, **settings).requires_grad_(False)
            read = random_weights(tensor_shapes(ours.arch), self.device)
            for name, parameter in self.model.named_parameters():
                parameter.copy_(read(name, ()))
        else:
            model = AutoModelForCausalLM.from_pretrained(ours.checkpoint.folder, config=config, **settings)
            self.model = model.to(self.device)
        self.cache = None

    @torch.inference_mode()
    def run(self, tokens, cache=None, keep=1):
        torch.set_num_threads(core_count())
        out = self.model(
            torch.tensor([tokens], device=self.device), past_key_values=cache, logits_to_keep=keep
        )
        self.cache = out.past_key_values
        return out.logits[0].float()

    def first_token(self, tokens):
        self.cache = None
        return seconds(lambda: int(self.run(tokens).argmax()))

    def next_token(self):
        """Seconds a token, after the last prompt."""
        return seconds(lambda: [int(self.run([5], self.cache).argmax()) for _ in range(DECODED)]) / DECODED

    def check(self, llm, tokens):
        logprobs = self.run(tokens, keep=0)[:-1].log_softmax(-1).cpu()
        theirs = logprobs.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
        error = float((theirs - torch.tensor(llm.score(tokens))).abs().mean())
        assert error < 0.1, f"log-probabilities differ from transformers' by {error:.2g} on average"
        return error


class Ours:
    def __init__(self, llm):
        self.llm, self.ranks, self.tokens = llm, len(llm.reports()), []

    def _take_cores(self):
        torch.set_num_threads(max(1, core_count() // self.ranks))

    def first_token(self, tokens):
        self._take_cores()
        self.tokens = tokens
        return seconds(cold, self.llm, tokens)

    def next_token(self):
        self._take_cores()
        return token_seconds(self.llm.generate(self.tokens, max_tokens=DECODED + 1, ignore_eos=True))


def report(title, figures, unit="s"):
    medians = show(title, figures, unit)
    best = min(value for name, value in medians.items() if name.startswith("transformers"))
    ratios = [f"{name} {best / value:.2f}x" for name, value in medians.items() if name.startswith("ringattn")]
    print(f"    against transformers' best: {', '.join(ratios)}", flush=True)
    return medians


def compare(options, lengths, decode_at, ranks=(1, 2), dtypes=("bfloat16", "float32"), file=None, repeats=3):
    with ExitStack() as stack:
        llms = [stack.enter_context(LLM(**options, ranks=count)) for count in ranks]
        tokens = tokens_of(options, file, max(lengths))
        peers = {f"transformers {dtype}": Transformers(options, getattr(torch, dtype)) for dtype in dtypes}
        errors = [peer.check(llm, tokens[:600]) for peer in peers.values() for llm in llms]
        print(f"Log-probabilities agree within {max(errors):.3f} on average", flush=True)

        sides = {f"ringattn on {count}": Ours(llm) for count, llm in zip(ranks, llms, strict=True)} | peers
        for length in sorted(lengths):
            runs = {name: partial(side.first_token, tokens[:length]) for name, side in sides.items()}
            if length < 1000:
                in_turns(runs, 1)  # warm-up; longer runs would not notice one
            count = 3 * repeats if length < 1000 else repeats if length <= decode_at else 1
            medians = report(f"First token at {length:,}", in_turns(runs, count))
            if length == decode_at:
                steps = {name: lambda side=side: 1000 * side.next_token() for name, side in sides.items()}
                report(f"Decode at {length:,}", in_turns(steps, 5), "ms")
                # Longer prompts run on the most ranks, against the peer's faster type.
                names = f"ringattn on {max(ranks)}", min(peers, key=medians.get)
                sides = {name: sides[name] for name in names}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL, help="a model trained to 8,192 tokens")
    parser.add_argument("--llama-layers", type=int, help="instead, this many layers of Llama-3.1-8B's shape")
    parser.add_argument("--file", help="real text to prompt with")
    parser.add_argument(
        "--lengths", type=int, nargs="+", default=[16, 77, 333, 1001, 2048, 8192, 16384, 32768]
    )
    parser.add_argument("--decode-at", type=int, default=8192)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"], help="of transformers")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.llama_layers:  # with a small vocabulary, so that five copies fit in memory
            options = dummy_model(folder, num_hidden_layers=args.llama_layers, vocab_size=16384)
        else:
            options = {"model": args.model, **yarn(max(*args.lengths, args.decode_at + DECODED + 1))}
        compare(
            options, args.lengths, args.decode_at, dtypes=args.dtypes, file=args.file, repeats=args.repeats
        )


if __name__ == "__main__":
    main()
