"""The parts of the GPU check. Lines that begin with "> " go into its summary."""

import logging
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from benchmarks.common import cold, dummy_model, seconds, token_seconds, tokens_of
from ringattn import LLM, InputError
from ringattn.attention import sparse
from ringattn.attention.backends.choice import candidates, choose_kernel
from ringattn.attention.backends.contract import OWN_BLOCK
from ringattn.attention.backends.paged_choice import choose_paged_kernel
from ringattn.attention.layout import one_chunk
from ringattn.attention.plans import plan_whole
from ringattn.attention.ring import Ring, fetch_from
from ringattn.attention.work_list import Entries, Readers, WorkList, build_work_list
from ringattn.distributed.devices import describe, synchronize
from ringattn.ops.encoding import Encoding
from ringattn.ops.pointwise import pointwise_for
from ringattn.ops.transfer import upload

TINY = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 2}


def say(text):
    print("".join(f"> {line}\n" for line in text.splitlines()), end="")


class Parts:
    def __init__(self, mode, folder):
        self.on_gpu, self.folder = mode == "cuda", folder
        self.device = torch.device("cuda", 0) if self.on_gpu else torch.device("cpu")
        self.k = 1024 if self.on_gpu else 4  # tokens in a "K"
        self.ranks = torch.cuda.device_count() if self.on_gpu else 2

    def model(self, **changes):
        return dummy_model(self.folder, **changes | ({} if self.on_gpu else TINY)) | {
            "device": self.device.type
        }

    def long_prompt(self):
        from benchmarks.sides import Transformers

        with LLM(**self.model(), kv_cache_memory="18GiB") as llm:
            say(f"{describe(self.device)}, torch {torch.__version__}")
            tokens = tokens_of(self.model(), None, 127 * self.k - 47)
            out = cold(llm, tokens, max_tokens=33)
            say(f"First token at {len(tokens):,}: {out.ttft_s:.2f} s")
            say(f"Decode: {token_seconds(out) * 1000:.1f} ms a token")
            questions = [[*tokens, first] for first in range(32)]
            together = llm.generate(questions, max_tokens=33, ignore_eos=True)
            say(f"32 questions on it: {token_seconds(together[-1]) * 1000:.1f} ms a step")
            checked = seconds(llm.generate, [[*tokens, 40, *range(7)]], max_tokens=1)
            say(f"A step of 8 tokens, as with a whole draft: {checked * 1000:.1f} ms")
            self.profile("decode", llm.generate, tokens, max_tokens=9, ignore_eos=True)
            for length in (77, self.k + 11, 19 * self.k + 3, 59 * self.k - 9):
                first, again = (cold(llm, tokens[:length], max_tokens=2).total_s for _ in range(2))
                say(f"New length {length:,}: {first:.3f} s, and again {again:.3f} s")
            self.profile("prefill at 31K", cold, llm, tokens[: 31 * self.k + 5])
            peer = Transformers(self.model(), torch.bfloat16)
            say(f"Log-probabilities differ from transformers' by {peer.check(llm, tokens[:600]):.3f}")
        theirs = min(peer.first_token(tokens) for _ in range(2))
        say(f"transformers' first token: {theirs:.2f} s, {theirs / out.ttft_s:.2f} times ours")

    def ring_share(self):
        """Rank 3 of 8, with local copies in place of transfers."""

        def pass_on(outgoing, incoming):
            incoming.copy_(kv[: len(incoming)])
            return lambda: None

        q, kv = self.random(8 * self.k, 8 * self.k)
        kernel = choose_kernel("auto", self.device, q.dtype, 32, 8, 128)
        ring = Ring(
            SimpleNamespace(size=8, pass_on=pass_on),
            kernel,
            pointwise_for(self.device, q.dtype),
            Encoding(q.dtype),
        )
        for length in (64 * self.k, 59 * self.k - 9, 17 * self.k + 3):
            layout = one_chunk(length, 8)
            own, plan = q[: layout.size(3)], plan_whole(layout, 3, 4 * len(q))
            taken = self.best_seconds(ring.attend, own, plan, fetch_from(kv), 128**-0.5)
            rate = 2 * own.numel() * length / taken / 1e12
            say(f"{kernel.name}, {length:,} tokens: {rate:.3g} TFLOP/s with merges")

    def kernels(self):
        q, kv = self.random(8 * self.k, 128 * self.k)
        for name in candidates(self.device, q.dtype):
            try:
                attend = choose_kernel(name, self.device, q.dtype, 32, 8, 128).attend
            except InputError as error:
                say(str(error))
                continue
            for n in (len(q), 7 * self.k + 1, 2 * self.k + 3):
                rectangle = self.best_seconds(attend, q[:n], *kv[: 4 * n].unbind(1), False, 0.1)
                square = self.best_seconds(attend, q[:n], *kv[:n].unbind(1), True, 0.1)
                tera = q[:n].numel() * n / 1e12
                rates = f"{16 * tera / rectangle:.3g} TFLOP/s full, {2 * tera / square:.3g} causal"
                say(f"{name}, {n:,} queries: {rates}")

        pool = kv.unflatten(0, (-1, 64))
        kernel, blocks = choose_paged_kernel(pool, Encoding(q.dtype), 32, 128), np.arange(len(pool))
        for rows in (1, 32):
            readers = Readers([range(len(kv) - rows, len(kv))], [0], 64)
            work = build_work_list(readers, Entries(0 * blocks, blocks, blocks), None, kernel.split)
            taken = self.best_seconds(
                kernel.attend, q[:rows], pool, WorkList(*upload(work, self.device)), None, 0.1
            )
            say(f"{kernel.name}, over pages: {rows} queries read {kv.nbytes / taken / 1e9:.0f} GB/s")

    def offload(self):
        """A quarter of the layers, to fit the time. Each layer has the same work and the same transfers."""
        options = self.model(num_hidden_layers=8) | {
            "allow_extrapolation": True,
            "max_model_len": 257 * self.k,
        }
        budget = (257 * self.k + 128) * 4096 * (8 if self.on_gpu else 2)
        variants = {
            "resident": {"kv_cache_memory": budget},
            "half offloaded": {"kv_cache_memory": budget // 2, "kv_offload": True},
            "int8": {"kv_cache_memory": budget, "kv_cache_dtype": "int8"},
        }
        first = None
        for name, changes in variants.items():
            with LLM(**options | changes) as llm:
                out = cold(llm, tokens_of(options, None, 256 * self.k), max_tokens=4)
            first = first or out
            rate = f"{first.ttft_s / out.ttft_s:.0%} of the resident rate"
            say(f"{name}: 256K in {out.ttft_s:.2f} s, {rate}; decode {token_seconds(out) * 1000:.1f} ms")

    def sparse(self):
        """Random weights have no sparsity: blocks are chosen as ever, then a random tenth is imposed."""
        choose = sparse.choose

        def imposed(*args):
            blocks = choose(*args)
            since, own = blocks.since, (blocks.since == OWN_BLOCK)
            earlier = own.cumsum(-1) == 0
            kept = earlier & (torch.rand(since.shape, device=since.device) < 0.1)
            return blocks._replace(since=torch.where(own, OWN_BLOCK, torch.where(kept, 0, blocks.size)))

        options = {"sparse": True, "kv_cache_memory": "18GiB", "block_size": 128 if self.on_gpu else 4}
        with mock.patch.object(sparse, "choose", imposed), LLM(**self.model(), **options) as llm:
            tokens = tokens_of(self.model(), None, 128 * self.k - 64)
            first, again = cold(llm, tokens), cold(llm, tokens)
            say(f"At {len(tokens):,}: {first.ttft_s:.2f} s, and again {again.ttft_s:.2f} s")
            say(f"The share of blocks, {again.blocks_kept:.1%}, is imposed: random weights have no sparsity")
            self.profile("sparse prefill at 64K", cold, llm, tokens[: 64 * self.k])

    def tests(self):
        self.command("pytest", "-v", "--tb=short", "tests/test_gpu.py", shown=slice(-8, None))

    def scaling(self):
        flags = [
            f"--{key.replace('_', '-')}={value}" for key, value in self.model(num_hidden_layers=4).items()
        ]
        flags += [f"--ranks={self.ranks}", f"--lengths={64 * self.k}", "--repeats=1"]
        self.command("ringattn", "bench", *flags, f"--rank-counts=1,{self.ranks}", f"--output={self.folder}")
        if self.ranks % 2 == 0:
            split = ["--tensor-parallel=2", f"--rank-counts={self.ranks}", f"--output={self.folder}/split"]
            self.command("ringattn", "bench", *flags, *split, "--measure=prefill", "--measure=decode")

    def command(self, *args, shown=slice(None)):
        """Its output is passed on as it comes, so that the log shows where a part ran out of time."""
        lines = []
        with subprocess.Popen(
            [sys.executable, "-u", "-m", *args], stdout=subprocess.PIPE, text=True
        ) as process:
            for line in process.stdout:
                print(line, end="")
                lines.append(line)
        say("".join(lines[shown]))
        assert process.returncode == 0

    def random(self, queries, keys):
        """With the strides that the model uses."""
        shapes = (queries, 48, 128), (keys, 2, 8, 128)
        qkv, kv = (torch.randn(shape, device=self.device, dtype=torch.bfloat16) for shape in shapes)
        return qkv[:, :32], kv

    def best_seconds(self, function, *args):
        def ten_times():
            for _ in range(10):
                function(*args)
            synchronize(self.device)

        return min(seconds(ten_times) for _ in range(3)) / 10

    def profile(self, title, function, *args, **kwargs):
        with torch.profiler.profile() as profile:
            function(*args, **kwargs)
        rows = {
            event.key: event.self_device_time_total if self.on_gpu else event.self_cpu_time_total
            for event in profile.key_averages()
            if event.device_type.name.lower() == self.device.type
        }
        say(f"Profile of {title}, {sum(rows.values()) / 1000:.0f} ms in kernels:")
        for key in sorted(rows, key=rows.get, reverse=True)[:5]:
            say(f"  {rows[key] / 1000:8.1f} ms  {key[:90]}")


if __name__ == "__main__":
    logging.basicConfig(format="> %(message)s")
    logging.getLogger("ringattn.engine.executor").setLevel(logging.INFO)  # it names the kernels
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        getattr(Parts(sys.argv[2], scratch), sys.argv[1])()
