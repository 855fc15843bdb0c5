"""A short `ringattn generate` against the equivalent transformers script, from launch to exit."""

import subprocess
import sys
from functools import partial

from benchmarks.common import SMOL, in_turns, seconds, show

PROMPT = "Tell a long story about a river."
SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained({SMOL!r}), AutoModelForCausalLM.from_pretrained({SMOL!r})
chat = [{{"role": "user", "content": {PROMPT!r}}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, min_new_tokens=32, max_new_tokens=32, do_sample=False)[0]))
"""


def main():
    ours = [
        "-m",
        "ringattn",
        "generate",
        "--model",
        SMOL,
        "--prompt",
        PROMPT,
        "--max-tokens=32",
        "--ignore-eos",
    ]
    commands = {"ringattn": ours, "ringattn on 2": [*ours, "--ranks=2"], "transformers": ["-c", SCRIPT]}
    runs = {
        name: partial(seconds, subprocess.run, [sys.executable, *args], check=True, capture_output=True)
        for name, args in commands.items()
    }
    in_turns(runs, 1)
    show("Launch to exit", in_turns(runs, 3))


if __name__ == "__main__":
    main()
