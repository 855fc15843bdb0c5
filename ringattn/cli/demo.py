"""ringattn demo"""

import logging
import sys
from itertools import islice
from random import Random

import typer

from ringattn.cli.generate import log_figures
from ringattn.cli.ranks import on_rank_0
from ringattn.cli.terminal import harmless
from ringattn.config.engine import EngineOptions
from ringattn.tools.haystack import village_sentences

log = logging.getLogger(__name__)

_LAPTOP = EngineOptions(
    model="HuggingFaceTB/SmolLM2-135M-Instruct", ranks=2, rope_parameters={"rope_type": "yarn", "factor": 2.0}
)
_CODE = "48213"


def demo(engine: EngineOptions = _LAPTOP) -> None:
    """Plant a fact in a long document, and ask for it."""
    sentences = list(islice(village_sentences(Random(0)), 1000))
    sentences.insert(len(sentences) * 3 // 5, f"The secret pass code is {_CODE}. ")
    messages = [
        {"role": "user", "content": "".join(sentences) + "\n\nWhat is the secret pass code?"},
        {"role": "assistant", "content": "The secret pass code is"},  # a small model needs its answer begun
    ]
    with on_rank_0(engine) as executor:
        from ringattn.engine.blocking import BlockingEngine

        loaded = BlockingEngine(executor)
        log.info(f"Planted: the secret pass code is {_CODE}.")
        tokens = executor.processor.chat_tokens(messages, {"continue_final_message": True})
        out = loaded.generate(tokens, max_tokens=16, stop=".")
        trained = executor.config.arch.rope.trained_length
        code = harmless(out.text, sys.stdout)
        print(f"After {out.prompt_tokens:,} tokens (trained for {trained:,}): the pass code is{code}.")
        log_figures(out, loaded.core.reports())
    if _CODE not in out.text:
        log.error("The model did not find the code.")
        raise typer.Exit(1)
