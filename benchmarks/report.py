"""Makes the table and the chart from the results of latency.py."""

import math
import statistics
import textwrap
from pathlib import Path

OURS = "nnkiln"
_OPENVINO = "OpenVINO"
_COLOURS = ("#1f5fa8", "#d9822b")  # one thread, and all


def compared(results: dict) -> list[dict]:
    return [row for row in results["models"] if len(row.get("seconds", ())) > 1]


def best_seconds(row: dict, engine: str, threads: int) -> float:
    """A peer may use fewer threads than it is allowed, if it is faster so. nnkiln may not."""
    times = row["seconds"].get(engine, {})
    if engine == OURS:
        return times[str(threads)]
    return min((time for used, time in times.items() if int(used) <= threads), default=math.inf)


def ratio(row: dict, threads: int) -> float:
    peers = min(best_seconds(row, name, threads) for name in row["seconds"] if name != OURS)
    return peers / best_seconds(row, OURS, threads)


def progress_line(row: dict, thread_counts: list[int]) -> str:
    if len(row.get("seconds", ())) < 2:
        return f"{row['model']:50}{_omission(row)}"
    ratios = (f"{ratio(row, n):6.2f}x on {_threads_text(n)}" for n in thread_counts)
    return f"{row['model']:50}{', '.join(ratios)}"


def headline(results: dict) -> str:
    rows, parts = compared(results), []
    for threads in results["threads"]:
        ratios = [ratio(row, threads) for row in rows]
        parts.append(
            f"**{statistics.geometric_mean(ratios):.2f} times** as fast on "
            f"{_threads_text(threads)} ({min(ratios):.2f} at the least)"
        )
    return (
        f"Against the fastest peer for each of {len(rows)} models, nnkiln is in the geometric mean "
        f"{' and '.join(parts)}."
    )


def table(results: dict) -> str:
    """Markdown."""
    rows, thread_counts = compared(results), results["threads"]
    headings = ["Model"]
    for threads in thread_counts:
        headings += [f"{OURS}, {_threads_text(threads)}", "LiteRT or ORT", _OPENVINO, "Ratio"]
    lines = [_cells(headings), "|---|" + "--:|" * (len(headings) - 1)]
    lines += [_table_row(row, thread_counts) for row in rows]
    key = (
        "Latencies are in microseconds. ONNX Runtime (ORT) runs the `.onnx` files and LiteRT the "
        "others. A dash marks an engine that cannot run the model, and bold a ratio below 1. "
        f"{_machine_text(results['machine'])}."
    )
    paragraphs = [_wrapped(headline(results)), "\n".join(lines), _wrapped(key)]
    paragraphs += [
        _wrapped(f"Not compared: `{row['model']}`, since {_omission(row)}.")
        for row in results["models"]
        if row not in rows
    ]
    return "\n\n".join(paragraphs) + "\n"


def draw_chart(results: dict, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    rows = sorted(compared(results), key=lambda row: ratio(row, 1))
    figure = Figure(figsize=(8.5, 1.5 + 0.21 * len(rows)), layout="constrained")
    axes, thread_counts = figure.subplots(), results["threads"]
    thickness, extremes = 0.76 / len(thread_counts), [0.9, 2.0]
    for series, (threads, colour) in enumerate(zip(thread_counts, _COLOURS, strict=False)):
        ratios = [ratio(row, threads) for row in rows]
        shift = ((len(thread_counts) - 1) / 2 - series) * thickness
        places = [place + shift for place in range(len(rows))]
        label = f"{_threads_text(threads)}: geometric mean {statistics.geometric_mean(ratios):.2f}x"
        axes.barh(places, [r - 1 for r in ratios], thickness, 1, color=colour, label=label)
        extremes += ratios
    least, most = min(extremes) / 1.05, max(extremes) * 1.05
    ticks = [t for t in (0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 50) if least <= t <= most]
    axes.set(xscale="log", xlim=(least, most), ylim=(-0.7, len(rows) - 0.3), axisbelow=True)
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(rows)), [row["model"] for row in rows], size=8, parse_math=False)
    axes.tick_params(which="both", length=0, labeltop=True)
    axes.spines[:].set_visible(False)
    axes.grid(axis="x", color="#dddddd")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(loc="lower right", edgecolor="#dddddd", framealpha=1)
    figure.suptitle("The fastest peer's time over nnkiln's (above 1x, nnkiln is faster)")
    figure.supxlabel(_wrapped(_machine_text(results["machine"])), size=8)
    # So that the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None})


def _table_row(row: dict, thread_counts: list[int]) -> str:
    own_peer = next((name for name in row["seconds"] if name not in (OURS, _OPENVINO)), "")
    cells = [f"`{row['model']}`"]
    for threads in thread_counts:
        times = (best_seconds(row, engine, threads) for engine in (OURS, own_peer, _OPENVINO))
        cells += [f"{time * 1e6:,.1f}" if math.isfinite(time) else "-" for time in times]
        gain = ratio(row, threads)
        cells.append(f"{gain:.2f}" if gain >= 1 else f"**{gain:.2f}**")
    return _cells(cells)


def _omission(row: dict) -> str:
    return f"it failed: {row['failure']}" if "failure" in row else "no peer runs it"


def _machine_text(machine: dict) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['processor']} ({machine['instructions']}), {machine['system']}, {versions}"


def _threads_text(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def _cells(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)
