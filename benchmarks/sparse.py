"""The first token with --sparse against the exact path, on 2 ranks. `ringattn eval` measures its fidelity."""

import argparse

from benchmarks.common import SMOL, cold, in_turns, show, tokens_of, yarn
from ringattn import LLM


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--file", help="real text to prompt with")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1001, 5400, 8192, 16384, 32768])
    parser.add_argument("--threshold", type=float)
    parser.add_argument("--repeats", type=int, default=3, help="up to 8,192 tokens; longer prompts run once")
    args = parser.parse_args()
    for length in args.lengths:
        options = {"model": args.model, "ranks": 2} | yarn(length)
        with LLM(**options) as exact, LLM(**options, sparse=True, sparse_threshold=args.threshold) as sparse:
            tokens = tokens_of(options, args.file, length)
            runs = {"exact": lambda t=tokens: cold(exact, t), "sparse": lambda t=tokens: cold(sparse, t)}
            outs = in_turns(runs, args.repeats if length <= 8192 else 1)
        medians = show(f"{length:,} tokens", {name: [out.ttft_s for out in outs[name]] for name in outs})
        print(
            f"    {medians['exact'] / medians['sparse']:.2f}x, kept {outs['sparse'][0].blocks_kept or 1:.1%}"
        )


if __name__ == "__main__":
    main()
