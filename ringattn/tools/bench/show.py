"""A sweep's table and plot."""

from matplotlib.figure import Figure

from ringattn.config.options import format_size
from ringattn.tools.results import Results, Row, log_axis, print_table

_FORMATS = {
    "tokens": ",",
    "first token s": ".3g",
    "spread": ".0%",
    "tokens/s": ",.1f",
    "TFLOP/s a rank": ".3g",
    "wait s": ".3f",
    "slowest/mean": ".2f",
}


def show(results: Results, figure: Figure) -> None:
    print_table([_cells(row) for row in results.rows], _FORMATS)
    measures = list(dict.fromkeys(row["measure"] for row in results.rows))
    weak = results.facts["bench"]["scaling"] == "weak"
    figure.set_size_inches(max(6, 3 * len(measures)), 3.6)
    figure.suptitle(
        f"{'Weak' if weak else 'Strong'} scaling; dotted is ideal, and x marks shared cores or GPUs"
    )
    for axes, measure in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True):
        rows = [row for row in results.rows if row["measure"] == measure]
        for series in dict.fromkeys(row["series"] for row in rows):
            fair, crowded = (
                [row for row in rows if (row["series"], row["oversubscribed"]) == (series, flag)]
                for flag in (False, True)
            )
            label = f"{series:,} tokens a rank" if weak else f"{series:,} tokens"
            (line,) = axes.plot(*_points(fair), "o-", label=label)
            ideal = [row["tokens_per_s"] / row["efficiency"] for row in fair]
            axes.plot(_points(fair)[0], ideal, ":", *_points(crowded), "x", color=line.get_color())
        log_axis(axes.xaxis, sorted({row["ranks"] for row in rows}))
        axes.set(title=measure, xlabel="ranks", ylabel="tokens/s", ylim=(0, None))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)


def _points(rows: list[Row]) -> tuple[list[int], list[float]]:
    return [row["ranks"] for row in rows], [row["tokens_per_s"] for row in rows]


def _cells(row: Row) -> Row:
    return {
        "measure": row["measure"],
        "tokens": row["length"],
        "ranks": row["ranks"],
        "first token s": row["seconds"] if row["measure"] in ("prefill", "follow-up") else None,
        "spread": row["spread"],
        "tokens/s": row["tokens_per_s"],
        "TFLOP/s a rank": row["tflops_per_rank"],
        "efficiency": "oversubscribed" if row["oversubscribed"] else f"{row['efficiency']:.0%}",
        "peak memory": format_size(row["peak_memory_bytes"]),
        "KV sent": format_size(row["kv_bytes_sent"]),
        "results sent": format_size(row["partial_bytes_sent"]),
        "wait s": row["wait_seconds"],
        "slowest/mean": row["slowest_over_mean"],
    }
