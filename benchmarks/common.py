"""What the benchmarks share: models, prompts, and how a figure is printed."""

import json
import resource
import statistics
import subprocess
import sys
import time
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from random import Random

from ringattn.cli.files import read_text
from ringattn.config.engine import EngineOptions
from ringattn.config.model import ModelConfig
from ringattn.tokenizer.inputs import InputProcessor
from ringattn.tools.haystack import village_sentences

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "dtype": "bfloat16",
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def dummy_model(folder, **changes):
    """Engine options for Llama-3.1-8B's shape with `changes`, and random weights.

    Such a model repeats itself, which drafts would guess, so they are off.
    """
    Path(folder, "config.json").write_text(json.dumps(LLAMA_8B | changes))
    return {"model": str(folder), "load_format": "dummy", "num_speculative_tokens": 0}


def yarn(length, trained=8192):
    """Engine options that make SmolLM2 valid for `length` tokens."""
    factor = -(-length // trained)
    return {"rope_parameters": {"rope_type": "yarn", "factor": float(factor)}} if factor > 1 else {}


def text_of(file):
    return read_text(file) if file else "".join(islice(village_sentences(Random(0)), 4000))


def processor_of(options):
    return InputProcessor(ModelConfig(EngineOptions(**options)))


def tokens_of(options, file, count):
    """The first `count` tokens of the file, repeated if it is too short. Without a tokenizer, random ones."""
    processor = processor_of(options)
    if not processor.tokenizer:
        return Random(0).choices(range(processor.config.arch.vocab_size), k=count)
    return list(islice(cycle(processor.tokenizer.encode(text_of(file))), count))


@cache
def torch_data_bytes():
    """What importing torch takes of a cap on a process's data. Its CUDA build takes 500 MiB more."""
    code = "import torch; print(open('/proc/self/status').read().split('VmData:')[1].split()[0])"
    return 1024 * int(subprocess.check_output([sys.executable, "-c", code]))


def cap_data(beyond_torch):
    """A `preexec_fn` that caps a process's data, and that of each process that it starts."""
    cap = torch_data_bytes() + beyond_torch
    return lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))


def seconds(function, *args, **kwargs):
    started = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - started


def cold(llm, tokens, max_tokens=1):
    llm.reset_prefix_cache()
    out = llm.generate(tokens, max_tokens=max_tokens, ignore_eos=True)
    assert out.cached_tokens == 0
    return out


def token_seconds(out):
    return (out.total_s - out.ttft_s) / (len(out.token_ids) - 1)


def in_turns(contenders, repeats):
    """Each contender's figures. They take turns, so that a change in the host's speed hits all alike."""
    figures = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            figures[name].append(measure())
    return figures


def summary(values):
    spread = f" ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else ""
    return f"{statistics.median(values):.3g}{spread}"


def show(title, figures, unit="s"):
    """Prints the figures, and returns their medians."""
    print(f"{title}: " + "; ".join(f"{n} {summary(v)} {unit}" for n, v in figures.items()), flush=True)
    return {name: statistics.median(values) for name, values in figures.items()}
