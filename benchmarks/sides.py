"""The engines that `peer` compares. Each takes token ids, and times itself."""

import json
import subprocess
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.common import processor_of, seconds
from ringattn.distributed.devices import core_count, pick_device
from ringattn.models.loader import random_weights
from ringattn.models.weights import tensor_shapes

DECODED = 48


class Engine:
    """One with a prefix cache. `generate(prompts, max_tokens, cold)` gives seconds and greedy answers."""

    def first_token(self, tokens):
        return self.generate([tokens], 1, True)[0]

    def step(self, prompts):
        """Seconds for each further token of all these prompts, which are cached first."""
        self.generate(prompts[:1], 1, False)
        self.generate(prompts, 1, False)
        short, long = (self.generate(prompts, count, False)[0] for count in (1, 1 + DECODED))
        return (long - short) / DECODED


class Ours(Engine):
    def __init__(self, llm):
        self.llm, self.ranks = llm, len(llm.reports())

    def generate(self, prompts, max_tokens, cold):
        torch.set_num_threads(max(1, core_count() // self.ranks))
        if cold:
            self.llm.reset_prefix_cache()
        started = time.perf_counter()
        outputs = self.llm.generate(prompts, max_tokens=max_tokens, ignore_eos=True)
        return time.perf_counter() - started, [output.token_ids for output in outputs]

    def agreement(self, other, tokens):
        """The share of the other's greedy tokens that are ours too, after the same tokens before them."""
        (answer,) = other.generate([tokens], DECODED, False)[1]
        ours = self.generate([tokens + answer[:count] for count in range(DECODED)], 1, False)[1]
        return sum(mine == [theirs] for mine, theirs in zip(ours, answer, strict=True)) / DECODED


class Process(Engine):
    """An engine of `peer_process`, under the Python that has it. Use it in a `with`."""

    def __init__(self, python, engine, folder, max_length):
        script = Path(__file__).with_name("peer_process.py")
        command = [python, "-P", script, engine, folder, str(core_count()), str(max_length)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def generate(self, prompts, max_tokens, cold):
        print(json.dumps([prompts, max_tokens, cold]), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        assert reply, "the peer's process has ended"
        return json.loads(reply)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()


class Transformers:
    """With SDPA, last-token logits, and the same weights and RoPE values as an engine with these options."""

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
            ours.checkpoint.weight_files()  # downloads them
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

    def step(self, prompts):
        """It has no prefix cache, so it goes on from the last prompt of `first_token`."""
        return seconds(lambda: [int(self.run([5], self.cache).argmax()) for _ in range(DECODED)]) / DECODED

    def check(self, llm, tokens):
        logprobs = self.run(tokens, keep=0)[:-1].log_softmax(-1).cpu()
        theirs = logprobs.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
        error = float((theirs - torch.tensor(llm.score(tokens))).abs().mean())
        assert error < 0.1, f"log-probabilities differ from transformers' by {error:.2g} on average"
        return error
