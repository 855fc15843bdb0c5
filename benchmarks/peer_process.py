"""Another engine, in a process and a Python of its own. It answers each line of JSON with one.

python peer_process.py ENGINE MODEL_FOLDER THREADS MAX_LENGTH
"""

import json
import os
import sys
import time


def openvino(folder, threads, max_length):
    import numpy as np
    import openvino_genai as genai
    from openvino import Core, Tensor

    dtype = "bf16" if "BF16" in Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES") else "f32"

    def pipeline(caching):
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens, scheduler.cache_size = 2048, 2  # GB
        scheduler.enable_prefix_caching = caching
        # The KV cache would otherwise be 8-bit, which is lossy.
        types = {"INFERENCE_PRECISION_HINT": dtype, "KV_CACHE_PRECISION": dtype}
        return genai.ContinuousBatchingPipeline(
            folder, scheduler, "CPU", types | {"INFERENCE_NUM_THREADS": threads}
        )

    pipelines = {cold: pipeline(caching=not cold) for cold in (False, True)}

    def generate(prompts, max_tokens, cold):
        config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
        inputs = [Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        results = pipelines[cold].generate(inputs, [config] * len(prompts))
        return [result.m_generation_ids[0] for result in results]

    return generate


def vllm(folder, threads, max_length):
    from vllm import LLM, SamplingParams

    # It shares the GPU with the other sides.
    llm = LLM(folder, max_model_len=max_length, gpu_memory_utilization=0.45, skip_tokenizer_init=True)

    def generate(prompts, max_tokens, cold):
        if cold:
            llm.reset_prefix_cache()
        sampling = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, detokenize=False)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return generate


def main(engine, folder, threads, max_length):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the engine prints stays out of the replies
    generate = {"openvino": openvino, "vllm": vllm}[engine](folder, int(threads), int(max_length))
    for line in sys.stdin:
        request = json.loads(line)
        started = time.perf_counter()
        answers = generate(*request)
        print(json.dumps([time.perf_counter() - started, answers]), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
