"""The service's targets, on 2 ranks with the official client."""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from random import Random

from benchmarks.common import SMOL, cold, in_turns, seconds, show, tokens_of, yarn
from benchmarks.serving import Server
from ringattn import LLM


def first_token(server, prompt, **extra):
    started = time.perf_counter()
    with server.complete(prompt, extra, max_tokens=1, stream=True) as stream:
        next(stream)
        return time.perf_counter() - started


def tokens_per_second(server, document, clients, questions):
    def ask(question):
        return server.complete(question, {"document": document}, max_tokens=96).usage.completion_tokens

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, [next(questions) for _ in range(clients)])) / (time.perf_counter() - started)


def during_prefill(server, prompt, questions):
    """Short requests arrive at random moments, whether or not earlier ones have been answered."""
    random, shorts = Random(0), []
    with ThreadPoolExecutor(64) as pool:
        long = pool.submit(first_token, server, prompt)
        while time.sleep(random.uniform(0.5, 2.5)) or not long.done():
            shorts.append(pool.submit(first_token, server, next(questions)))
        return long.result(), [short.result() for short in shorts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--file", help="real text to prompt with")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    options = {"model": args.model, "ranks": 2, "kv_cache_memory": "2GiB"} | yarn(16384)
    flags = [
        f"--{key.replace('_', '-')}={json.dumps(v) if isinstance(v, dict) else v}"
        for key, v in options.items()
    ]
    with Server(*flags) as server, LLM(**options) as llm, tempfile.TemporaryDirectory() as folder:
        tokens = tokens_of(options, args.file, 16384)
        starts = count(100)  # a first token of its own keeps each prompt cold
        questions = ([next(starts), *tokens[9000:9015]] for _ in count())
        runs = {
            "Python": lambda: seconds(cold, llm, tokens[:8192]),
            "HTTP": lambda: first_token(server, [next(starts), *tokens[1:8192]]),
        }
        first = show("First token at 8K", in_turns(runs, args.repeats))
        print(f"    HTTP takes {first['HTTP'] / first['Python'] - 1:+.1%}")

        name = server.add_document(tokens[:8192])["id"]
        runs = {"HTTP": lambda: first_token(server, next(questions) + tokens[:16], document=name)}
        print(f"    {first['HTTP'] / show('A second question', in_turns(runs, 9))['HTTP']:.0f}x sooner")

        document = llm.add_document(tokens[:8192])
        print(f"Saving: {seconds(llm.save_document, document, f'{folder}/saved'):.3g} s")

        def load():
            llm.delete_document(*llm.documents())
            return seconds(llm.load_document, f"{folder}/saved")

        print(f"    {first['Python'] / show('Loading', in_turns({'Python': load}, 5))['Python']:.0f}x sooner")

        runs = {n: lambda n=n: tokens_per_second(server, name, n, questions) for n in (1, 8)}
        rates = show("Clients on one document", in_turns(runs, 3), "tokens/s")
        print(f"    {rates[8] / rates[1]:.1f}x")

        long, shorts = during_prefill(server, [next(starts), *tokens[1:16300]], questions)
        show("During a 16K prefill", {"that prefill": [long], f"{len(shorts)} short requests": shorts})
        print(f"    {statistics.median(shorts) / long:.1%} of the prefill's time")


if __name__ == "__main__":
    main()
