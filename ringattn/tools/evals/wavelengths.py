"""What a RoPE setting does to each pair of channels."""

import math
from dataclasses import replace

from matplotlib.figure import Figure

from ringattn.config.model import ModelConfig
from ringattn.config.rope import brief
from ringattn.models import rope
from ringattn.tools.results import Results, log_axis, print_table


def run(model: ModelConfig, results: Results) -> None:
    config = model.arch.rope
    results.facts |= {
        "values": config.values,
        "sources": config.sources,
        "attention_factor": rope.attention_factor(config),
        "trained_length": config.trained_length,
        "valid_length": config.valid_length,
        "notes": list(filter(None, [*config.warnings, config.limit_note.strip()])),
    }
    unscaled = replace(
        config,
        head_dim=config.rotary_dim,
        values=config.values | {"rope_type": "default", "partial_rotary_factor": 1},
    )
    before, after = (rope.frequencies(which, config.valid_length).tolist() for which in (unscaled, config))
    results.rows += [
        {
            "pair": pair,
            "wavelength_before": 2 * math.pi / old,
            "wavelength_after": 2 * math.pi / new if new else None,
        }
        for pair, (old, new) in enumerate(zip(before, after, strict=True))
    ]


def show(results: Results, figure: Figure) -> None:
    facts, axes = results.facts, figure.subplots()
    print_table(
        [
            {"key": key, "value": brief(value), "from": facts["sources"][key]}
            for key, value in facts["values"].items()
        ]
    )
    print(f"\nTrained to {facts['trained_length']:,} tokens, valid up to {facts['valid_length']:,}.", end=" ")
    print(f"Queries and keys are scaled by {facts['attention_factor']:.4g}.", *facts["notes"], sep="\n")

    for when, style in (("before", "o-"), ("after", ".-")):
        axes.plot(
            [row[f"wavelength_{when}"] or math.nan for row in results.rows], style, label=f"{when} scaling"
        )
    for name, style in (("trained", ":"), ("valid", "--")):
        length = facts[f"{name}_length"]
        axes.axhline(length, color="grey", linestyle=style, label=f"{name} length, {length:,}")
    log_axis(axes.yaxis)
    axes.set(
        xlabel="pair of channels",
        ylabel="wavelength in tokens",
        title=f"RoPE: {facts['values']['rope_type']}",
    )
    axes.legend(frameon=False)
