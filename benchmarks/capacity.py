"""The longest context on 1 to 8 ranks and in transformers, under a hard cap on each process's memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile

from benchmarks.common import cap_data, dummy_model

# Nearly all of its memory is KV: 64 KiB a token and layer.
KV_HEAVY = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 16, "head_dim": 256}
KV_HEAVY |= {"model_type": "mistral", "sliding_window": None}  # transformers' Llama refuses this shape
KV_HEAVY |= {"num_attention_heads": 32, "num_key_value_heads": 32}
STEPS = {"device": "cpu", "dtype": "float32", "chunk_size": 64, "query_threshold": 16, "block_size": 16}


def capped(cap, job, *args):
    """A job's result, from a process of its own. Its workers inherit the cap."""
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.capacity", "--job", json.dumps([job, *args])],
        preexec_fn=cap_data(cap),
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


def fill(options, length=None):
    """Runs `length` tokens, by default the most that the engine admits."""
    from ringattn import InputError
    from ringattn.config.engine import EngineOptions
    from ringattn.engine.blocking import BlockingEngine
    from ringattn.engine.executor import Executor
    from ringattn.engine.sizing import RUNTIME_BYTES

    with Executor.start(EngineOptions(**options)) as executor:
        engine = BlockingEngine(executor)
        sizing, length = engine.core.sizing, length or engine.core.longest_sequence
        try:
            engine.generate([5] * length, max_tokens=1)
        except InputError as refusal:
            return {"refusal": str(refusal)}
        fullest = max(engine.core.reports(), key=lambda report: report.peak_memory_bytes)
        predicted = RUNTIME_BYTES["cpu"] + sizing.weight_bytes + sizing.workspace_bytes + fullest.kv_bytes
        return {
            "length": length,
            "peak": fullest.peak_memory_bytes,
            "kv": fullest.kv_bytes,
            "predicted": predicted,
        }


def transformers_longest(folder, most):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    fits, fails = 0, 2 * most
    while fails - fits > most // 50:
        length = (fits + fails) // 2
        try:
            with torch.inference_mode():
                model(torch.full((1, length), 5), logits_to_keep=1)
            fits = length
        except (RuntimeError, MemoryError):
            fails = length
    return fits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap-mib", type=int, default=1280, help="beyond what importing torch takes")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job, *arguments = json.loads(args.job)
        print(json.dumps({"fill": fill, "transformers": transformers_longest}[job](*arguments)))
        return
    cap, alone = args.cap_mib * 2**20, None
    with tempfile.TemporaryDirectory() as folder:
        options = dummy_model(folder, **KV_HEAVY, num_hidden_layers=48) | STEPS
        for ranks in (1, 2, 4, 8):
            out = capped(cap, "fill", options | {"ranks": ranks})
            alone = alone or out["length"]
            peak = f"peak {out['peak'] / 2**20:.0f} MiB, predicted {out['predicted'] / out['peak'] - 1:+.1%}"
            print(
                f"{ranks} ranks: {out['length']:,} tokens, {out['length'] / alone / ranks:.2f} N; {peak}",
                flush=True,
            )
        print("One rank, at three times its length:", capped(cap, "fill", options, 3 * alone)["refusal"])
        print(f"transformers: {capped(cap, 'transformers', folder, alone):,} tokens", flush=True)

        options = dummy_model(folder, **KV_HEAVY, num_hidden_layers=3) | STEPS | {"ranks": 2}
        for length in (640, 6400):
            out = capped(cap, "fill", options, length)
            print(f"Peak beside KV at {length:,} tokens: {(out['peak'] - out['kv']) / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
