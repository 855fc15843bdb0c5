"""Decode with drafts from the prompt against decode without, for answers that quote and that do not."""

import argparse
import statistics
from functools import partial

from benchmarks.common import SMOL, in_turns, processor_of, show, token_seconds, tokens_of
from ringattn import LLM

ANSWER_TOKENS = 64
QUESTIONS = {
    "The first paragraph": ("Copy the first paragraph of the text exactly.", {}),
    "A summary": ("Summarize this text in your own words.", {}),
    "A poem": ("Forget the text. Write a poem about the sea.", {}),
    "A sampled story": ("Invent a new adventure for the main character.", {"temperature": 0.8, "seed": 0}),
}


def quoted_share(answer, document, run=4):
    """Of the answer's runs of tokens, those that the document has."""
    runs = {tuple(document[start : start + run]) for start in range(len(document))}
    return statistics.mean(answer[start : start + run] in runs for start in range(len(answer) - run))


def token_ms(llm, chat, sampling, answers):
    out = llm.chat(chat, max_tokens=ANSWER_TOKENS, ignore_eos=True, **sampling)
    answers.add(tuple(out.token_ids))
    return token_seconds(out) * 1000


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
    tokenizer = processor_of(options).tokenizer
    passage = tokenizer.decode(tokens[-400:-250])
    questions = QUESTIONS | {"A given passage": (f"Repeat this passage word for word:\n\n{passage}", {})}
    with LLM(**options) as drafting, LLM(**options, num_speculative_tokens=0) as plain:
        for name, (question, sampling) in questions.items():
            chat, answers = [{"role": "user", "content": f"{tokenizer.decode(tokens)}\n\n{question}"}], set()
            runs = {
                "drafts": partial(token_ms, drafting, chat, sampling, answers),
                "none": partial(token_ms, plain, chat, sampling, answers),
            }
            medians = show(f"{name}, a token", in_turns(runs, args.repeats), "ms")
            speedup, share = medians["none"] / medians["drafts"], quoted_share(min(answers), tokens)
            print(f"    {speedup:.2f}x; {share:.0%} quoted; the same tokens: {len(answers) == 1}")


if __name__ == "__main__":
    main()
