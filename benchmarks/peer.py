"""ringattn beside the other engines on the same cores or GPU, in turns. Drafts are off on all sides."""

import argparse
import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from benchmarks.common import SMOL, dummy_model, in_turns, show, tokens_of, yarn
from benchmarks.sides import DECODED, Ours, Process, Transformers
from ringattn import LLM

QUESTIONS, QUESTION_TOKENS = 8, 13


def start_engines(args, model, folder, max_length, stack):
    """Those that were asked for, on the weights and RoPE values of this transformers model."""
    engines, saved, converted = {}, Path(folder, "saved"), Path(folder, "openvino")
    if args.openvino or args.vllm:
        model.save_pretrained(saved)
    if args.openvino:
        export = ["export", "openvino", "--task=text-generation-with-past", "--weight-format=fp16"]
        command = [args.openvino / "bin/optimum-cli", *export, f"--model={saved}", converted]
        subprocess.run(command, check=True)
        engines["OpenVINO"] = Process(args.openvino / "bin/python", "openvino", converted, max_length)
    if args.vllm:
        engines["vLLM"] = Process(args.vllm / "bin/python", "vllm", saved, max_length)
    return {name: stack.enter_context(engine) for name, engine in engines.items()}


def report(title, measures, repeats, unit="s"):
    figures = in_turns(measures, repeats)
    if unit == "ms":
        figures = {name: [1000 * value for value in values] for name, values in figures.items()}
    medians = show(title, figures, unit)
    ours = {name: value for name, value in medians.items() if name.startswith("ringattn")}
    for peer in [name for name in medians if name not in ours]:
        ratios = ", ".join(f"{name} {medians[peer] / value:.2f}x" for name, value in ours.items())
        print(f"    against {peer}: {ratios}", flush=True)


def compare(args, engines, plain, tokens):
    """`plain` are transformers' sides, which have no prefix cache and no batches."""
    for length in sorted({*args.lengths, args.decode_at}):
        sides = engines | plain if length <= args.transformers_up_to else engines
        runs = {name: partial(side.first_token, tokens[:length]) for name, side in sides.items()}
        if length < 4000:
            in_turns(runs, 1)  # a warm-up, which longer runs would not notice
        report(f"First token at {length:,}", runs, args.repeats * (3 if length < 4000 else 1))
        if length != args.decode_at:
            continue
        steps = {name: partial(side.step, [tokens[:length]]) for name, side in sides.items()}
        report(f"Decode at {length:,}", steps, 5, "ms")
        starts = range(length, length + QUESTIONS * QUESTION_TOKENS, QUESTION_TOKENS)
        prompts = [tokens[:length] + tokens[start : start + QUESTION_TOKENS] for start in starts]
        steps = {name: partial(side.step, prompts) for name, side in engines.items()}
        report(f"{QUESTIONS} questions on that document, a step", steps, 5, "ms")


def run(args, folder, stack):
    max_length = max(*args.lengths, args.decode_at + QUESTIONS * QUESTION_TOKENS) + DECODED + 1
    if args.llama_layers:  # with a small vocabulary, so that all copies fit in memory
        options = dummy_model(folder, num_hidden_layers=args.llama_layers, vocab_size=16384)
    else:
        options = {"model": args.model, **yarn(max_length)}
    tokens = tokens_of(options, args.file, max_length)
    plain = {f"transformers {dtype}": Transformers(options, getattr(torch, dtype)) for dtype in args.dtypes}
    others = start_engines(args, next(iter(plain.values())).model, folder, max_length, stack)
    options |= {"num_speculative_tokens": 0, "kv_cache_memory": args.kv_cache_memory}
    ours = {f"ringattn on {n}": Ours(stack.enter_context(LLM(**options, ranks=n))) for n in args.ranks}

    for name, side in ours.items():
        error = max(peer.check(side.llm, tokens[:600]) for peer in plain.values())
        print(f"{name}: log-probabilities agree with transformers' within {error:.3f} on average")
        for peer, engine in others.items():
            share = side.agreement(engine, tokens[:600])
            print(f"{name}: {share:.0%} of {peer}'s greedy tokens are ours too", flush=True)
            assert share > 0.8, "rounding alone does not explain that"
    compare(args, ours | others, plain, tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL, help="a model trained to 8,192 tokens")
    parser.add_argument("--llama-layers", type=int, help="instead, this many layers of Llama-3.1-8B's shape")
    parser.add_argument("--file", help="real text to prompt with")
    parser.add_argument("--openvino", type=Path, help="a venv with openvino-genai and optimum-intel")
    parser.add_argument("--vllm", type=Path, help="a venv with vLLM")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"], help="of transformers")
    parser.add_argument("--transformers-up-to", type=int, default=8192, help="its longest prompt")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--kv-cache-memory", default="2GiB", help="of each of our ranks")
    parser.add_argument("--lengths", type=int, nargs="+", default=[101, 333, 1001, 1999])
    parser.add_argument("--decode-at", type=int, default=7919, help="a length for decode as well")
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        run(parser.parse_args(), folder, stack)


if __name__ == "__main__":
    main()
