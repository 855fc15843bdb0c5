"""The same work through each interface, and under each option. Drafts are off."""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

from benchmarks.common import SMOL, cold, in_turns, processor_of, seconds, show, token_seconds, tokens_of
from benchmarks.serving import Server
from ringattn import LLM

CALLERS, DECODED = 8, 48


def flags_of(options):
    return [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]


def step_ms(generate, prompts):
    """For each further token of all these prompts. `generate(prompts, max_tokens)` finds them cached."""
    generate(prompts, 1)
    return (seconds(generate, prompts, 1 + DECODED) - seconds(generate, prompts, 1)) / DECODED * 1000


def from_threads(call):
    def generate(prompts, max_tokens):
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(lambda prompt: call(prompt, max_tokens=max_tokens), prompts))

    return generate


def command_line(options, text):
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, end="", flush=True)
        command = ["generate", *flags_of(options), f"--file={file.name}", "--raw", "--json", "--ignore-eos"]
        command = [sys.executable, "-m", "ringattn", *command, f"--max-tokens={1 + DECODED}"]
        out = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return out["ttft_s"], (out["total_s"] - out["ttft_s"]) / DECODED * 1000


def interfaces(options, tokens, text, repeats):
    firsts = count(100)  # a first token of its own keeps a prompt cold
    with Server(*flags_of(options)) as server, LLM(**options) as llm:
        python = partial(llm.generate, ignore_eos=True)
        calls = {"Python": python, "HTTP": server.complete}
        runs = {
            name: lambda call=call: seconds(call, [next(firsts), *tokens[1:]], max_tokens=1)
            for name, call in calls.items()
        }
        show("  First token", in_turns(runs, repeats))
        batched = {
            "Python": lambda prompts, max_tokens: python(prompts, max_tokens=max_tokens),
            "Python threads": from_threads(python),
            "HTTP": from_threads(server.complete),
        }
        for callers in (1, CALLERS):
            prompts = [[*tokens, first] for first in range(100, 100 + callers)]
            runs = {name: partial(step_ms, generate, prompts) for name, generate in batched.items()}
            show(f"  A step of {callers}", in_turns(runs, repeats), "ms")
    first, step = command_line(options, text)
    print(f"  The command line, once: first token {first:.3g} s, a step {step:.3g} ms", flush=True)


def variants(options, tokens):
    changes = {
        "default": {},
        "int8": {"kv_cache_dtype": "int8"},
        "offloaded": {"kv_offload": True, "kv_cache_memory": "3MiB", "kv_offload_memory": "1GiB"},
    }
    for name, change in changes.items():
        with LLM(**options | change) as llm:
            cold(llm, tokens[:300], 2)
            out = cold(llm, tokens, 1 + DECODED)
            print(f"  {name}: first token {out.ttft_s:.3g} s, a step {token_seconds(out) * 1000:.3g} ms")
            if not change:
                documents(llm, tokens)


def documents(llm, tokens):
    with tempfile.TemporaryDirectory() as folder:
        llm.save_document(document := llm.add_document(tokens), f"{folder}/saved")
        llm.delete_document(document)
        print(f"  load_document: {seconds(llm.load_document, f'{folder}/saved'):.3g} s")
    print(f"  score: {seconds(llm.score, tokens):.3g} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--file", help="real text to prompt with")
    parser.add_argument("--lengths", type=int, nargs="+", default=[127, 3001])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument(
        "--parts", nargs="+", choices=["interfaces", "options"], default=["interfaces", "options"]
    )
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    options = {"model": args.model, "ranks": args.ranks, "tensor_parallel": args.tensor_parallel}
    options |= {"num_speculative_tokens": 0, "kv_cache_memory": "1GiB"}
    for length in args.lengths:
        print(f"{length:,} tokens", flush=True)
        tokens = tokens_of(options, args.file, length)
        if "interfaces" in args.parts:
            interfaces(options, tokens, processor_of(options).tokenizer.decode(tokens), args.repeats)
        if "options" in args.parts:
            variants(options, tokens)


if __name__ == "__main__":
    main()
