"""Decode with drafts from the prompt against decode without, for answers that quote and that do not."""

import argparse
from functools import partial

from benchmarks.common import SMOL, in_turns, processor_of, show, token_seconds, tokens_of
from ringattn import LLM

ANSWER_TOKENS = 96
QUESTIONS = {
    "A summary": ("Summarize this text in your own words.", {}),
    "A poem": ("Forget the text. Write a poem about the sea.", {}),
    "A sampled story": ("Invent a new adventure for the main character.", {"temperature": 0.8, "seed": 0}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--file", help="real text to prompt with")
    parser.add_argument("--length", type=int, default=3001)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    options = {"model": args.model, "ranks": args.ranks, "kv_cache_memory": "1GiB"}
    tokens = tokens_of(options, args.file, args.length)
    text = processor_of(options).tokenizer.decode(tokens)

    def ask(question, llm, **sampling):
        return llm.chat([{"role": "user", "content": f"{text}\n\n{question}"}], **sampling)

    # A small model quotes reliably only once the quotation has been begun for it.
    begun = tokens + tokens[args.length // 3 :][:12]
    tasks = {"A quotation": lambda llm, **sampling: llm.generate(begun, **sampling)}
    tasks |= {name: partial(ask, question, **sampling) for name, (question, sampling) in QUESTIONS.items()}

    with LLM(**options) as drafting, LLM(**options, num_speculative_tokens=0) as plain:
        for name, task in tasks.items():
            answers = set()

            def token_ms(llm, task=task, answers=answers):
                out = task(llm, max_tokens=ANSWER_TOKENS, ignore_eos=True)
                answers.add(tuple(out.token_ids))
                return token_seconds(out) * 1000

            runs = {"drafts": partial(token_ms, drafting), "none": partial(token_ms, plain)}
            medians = show(f"{name}, a token", in_turns(runs, args.repeats), "ms")
            print(f"    {medians['none'] / medians['drafts']:.2f}x; the same tokens: {len(answers) == 1}")


if __name__ == "__main__":
    main()
