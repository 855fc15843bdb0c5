"""ringattn plan"""

import json
import math
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ringattn.cli.files import read_document
from ringattn.cli.options import AsJson, Encoding
from ringattn.config.engine import EngineOptions
from ringattn.config.options import format_size
from ringattn.config.tools import PlanOptions
from ringattn.errors import InputError

if TYPE_CHECKING:
    from ringattn.tokenizer.inputs import InputProcessor


def plan(
    engine: EngineOptions,
    options: PlanOptions,
    files: Annotated[
        list[str] | None,
        typer.Option(help="Sample documents, or folders of them. Plans for their 95th percentile."),
    ] = None,
    more_files: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,  # as in --files *.txt
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Work out memory, the longest context and the fewest GPUs. It needs no weights and no GPU."""
    from ringattn.config.model import ModelConfig
    from ringattn.tokenizer.inputs import InputProcessor
    from ringattn.tools.planner import Planner

    if (files and options.context) or (more_files and not files):
        raise InputError("Give either --context or --files.")
    config = ModelConfig(engine)
    context = options.context
    if files:
        context = _usual_length(InputProcessor(config), files + (more_files or []), encoding)
    figures = Planner(config, options, context or config.max_model_len).plan()
    try:
        config.check_length(figures["context"], "The context has")
        figures["warning"] = None
    except InputError as refusal:
        figures["warning"] = str(refusal)
    figures["command"] = figures["fewest"] and _command(engine, **figures["fewest"])
    print(json.dumps(figures, indent=1) if as_json else "\n".join(_lines(figures)))


def _usual_length(processor: "InputProcessor", names: list[str], encoding: str | None) -> int:
    paths = [
        path
        for name in map(Path, names)
        for path in ([file for file in name.glob("[!.]*") if file.is_file()] if name.is_dir() else [name])
    ]
    if not paths:
        raise InputError(f"There are no files in {names[0]}.")
    tokenizer = processor.require_tokenizer()
    lengths = sorted(
        sum(1 for _ in tokenizer.encode_plain(read_document(str(path), encoding))) for path in paths
    )
    return lengths[math.ceil(0.95 * len(lengths)) - 1]


def _command(engine: EngineOptions, ranks: int, tensor_parallel: int, hosts: int) -> str:
    flags, defaults = [], asdict(EngineOptions(model=""))
    for name, value in asdict(replace(engine, ranks=None, tensor_parallel=tensor_parallel)).items():
        if value != defaults[name]:
            flag = ("--no-" if value is False else "--") + name.replace("_", "-")
            flags += (
                [flag]
                if isinstance(value, bool)
                else [flag, value if isinstance(value, str) else json.dumps(value)]
            )
    place = (
        f'--nnodes {hosts} --node-rank "$HOST_RANK" --master-addr "$HEAD"' if hosts > 1 else "--standalone"
    )
    return f"torchrun {place} --nproc-per-node {ranks // hosts} -m ringattn serve {shlex.join(flags)}"


def _lines(figures: dict[str, Any]) -> list[str]:
    def size(key: str) -> str:
        return format_size(figures[key])

    lines = [
        f"{figures['context']:,} tokens need {size('kv_bytes')} of KV, "
        f"at {size('kv_bytes_per_token')} a token.",
        f"On {figures['ranks']} x {size('device_memory_bytes')}, "
        f"tensor parallel {figures['tensor_parallel']}, a rank holds:",
        *(
            f"  {part.replace('weight', 'weights'):<10} {size(f'{part.lower()}_bytes_per_rank'):>10}"
            for part in ("weight", "KV", "workspace", "runtime", "peak")
        ),
    ]
    if figures["offloaded_bytes_per_rank"]:
        lines.append(f"and {size('offloaded_bytes_per_rank')} of KV in host memory.")
    lines += [
        f"It fits, {figures['documents_at_once']:,} such document(s) at once."
        if figures["fits"]
        else "It does not fit.",
        f"Memory allows {figures['longest_context']:,} tokens; "
        f"max_model_len is {figures['max_model_len']:,}.",
    ]
    if figures["warning"]:
        lines.append(f"Warning: {figures['warning']}")
    if fewest := figures["fewest"]:
        lines += [f"Fewest devices: {fewest['ranks']}", f"  {figures['command']}"]
    else:
        lines.append("No number of these devices is enough.")
    if not (projected := figures["projection"]):
        return [*lines, "For a projection of speed, name a card or give --tflops."]
    lines += [
        f"Projection, not a measurement: first token in {projected['ttft_s']:.3g} s, if each rank sustains "
        f"{projected['assumed_tflops']:g} TFLOP/s of exact prefill and no transfer shows."
    ]
    if tokens := projected["chunk_size_to_hide"]:
        verdict = "hides" if projected["link_hides"] else "does not hide"
        lines.append(
            f"  At {projected['assumed_link_gb_per_s']:g} GB/s the ring {verdict} behind compute: "
            f"that takes chunks of {tokens:,} tokens a rank."
        )
    return lines
