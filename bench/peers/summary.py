"""The table and the plot of a comparison."""

import itertools
from dataclasses import replace
from pathlib import Path

from rows import LABELS, PEERS, Row, Setting

COLUMNS = ["KL", "Of the best peer's", "Perplexity", "Seconds", "Of AutoRound's", "CPU seconds", "Peak MB"]


def by_experiment(rows: list[Row]) -> list[tuple[Setting, list[Row]]]:
    """Groups sorted rows that differ only in bits, seed and tool."""
    groups = itertools.groupby(rows, key=lambda row: replace(row.setting, bits=0, seed=0))
    return [(setting, list(members)) for setting, members in groups]


def kind_of(text: str) -> str:
    return Path(text.rpartition("@")[0]).stem


def describe(s: Setting) -> str:
    return (
        f"{s.nsamples} × {s.seqlen} tokens of {kind_of(s.calib)}, "
        f"scored on {s.score_windows} × {s.score_seqlen} of {', '.join(map(kind_of, s.texts))}"
    )


def cells(values: list[str]) -> str:
    return f"| {' | '.join(values)} |\n"


def header(s: Setting) -> str:
    """KL and perplexity are means over the texts. With several, each also has its own KL."""
    figures = [*map(kind_of, s.texts)] * (len(s.texts) > 1) + COLUMNS
    return cells(["Bits", "Seed", "Tool", *figures]) + "|---:|---:|---|" + "---:|" * len(figures) + "\n"


def share(value: float, others: list[float]) -> str:
    return f"{value / min(others):.2f}" if others and min(others) > 0 else ""


def is_disturbed(row: Row) -> bool:
    return row.stolen_seconds > 0.1 * row.cpu_seconds


def table_line(row: Row, rows: list[Row]) -> str:
    peers = [other for other in rows if other.setting == row.setting and other.tool in PEERS]
    strongest_ran = {"autoround", "gptq"} <= {peer.tool for peer in peers}
    kl_share = share(row.kl, [peer.kl for peer in peers]) if strongest_ran else ""
    timed = [peer.seconds for peer in peers if (peer.tool, peer.processor) == ("autoround", row.processor)]
    of_texts = [f"{score.kl:.4f}" for score in row.scores] * (len(row.scores) > 1)
    quality = [*of_texts, f"{row.kl:.4f}", kl_share, f"{row.perplexity:.2f}"]
    seconds = f"{row.seconds:.0f}{'*' if is_disturbed(row) else ''}"
    cost = [seconds, share(row.seconds, timed), f"{row.cpu_seconds:.0f}", f"{row.peak_bytes / 1e6:.0f}"]
    return cells([str(row.setting.bits), str(row.setting.seed), LABELS[row.tool], *quality, *cost])


def table(rows: list[Row]) -> str:
    parts = []
    for s, members in by_experiment(rows):
        grid = f"groups of {s.group_size}, {'symmetric' if s.symmetric else 'asymmetric'}"
        processors = " and ".join(sorted({row.processor for row in members}))
        title = f"`{s.model}`: {describe(s)}; {grid}; {s.threads} threads on {processors}. "
        title += f"Float perplexity {members[0].reference_perplexity:.2f}."
        ordered = sorted(members, key=lambda row: (-row.setting.bits, row.setting.seed))
        parts.append(f"{title}\n\n{header(s)}" + "".join(table_line(row, members) for row in ordered))
    if any(map(is_disturbed, rows)):
        parts.append("\\* The virtual machine's host withheld more than a tenth of the processor time.\n")
    return "\n".join(parts)


def plot(rows: list[Row], path: Path) -> None:
    """A panel for each experiment and width, from its first seed."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "omniq", "text.parse_math": False})
    panels = [
        [row for row in members if row.setting == replace(members[0].setting, bits=bits)]
        for _, members in by_experiment(rows)
        for bits in sorted({row.setting.bits for row in members}, reverse=True)
    ]
    panels = [panel for panel in panels if panel]
    columns = min(3, len(panels))
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(4.2 * columns, 3.2 * lines + 0.4), layout="constrained")
    legend = {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(lines, columns, index + 1, xscale="log", yscale="log")
        for row in panel:
            marker, colour = "s" if row.tool in PEERS else "o", f"C{list(LABELS).index(row.tool)}"
            legend[LABELS[row.tool]] = axes.plot(row.seconds, row.kl, marker, color=colour, markersize=8)[0]
        s = panel[0].setting
        axes.set_title(f"{Path(s.model).name}, {s.bits} bits\n{describe(s).split(',')[0]}", fontsize=10)
        axes.set(xlabel="seconds", ylabel="KL to the original")
        for axis, ticks in ((axes.xaxis, (1, 3)), (axes.yaxis, (1, 1.5, 2, 3, 5, 7))):
            axis.set_major_locator(LogLocator(subs=ticks))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
        axes.margins(0.12)
        axes.grid(alpha=0.3)
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=min(len(legend), 2 * columns))
    figure.savefig(path, metadata={"Date": None})
