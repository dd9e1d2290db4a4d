"""The suite's results as Markdown tables and a chart."""

import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from engines import CPU, NATIVE, OURS, WEBGPU
from startup import Start
from timing import Time

ENGINES = [OURS, NATIVE, WEBGPU, CPU]
ENCODERS = ["minilm", "vit", "resnet50", "whisper-encoder"]
CHART = "performance.svg"


@dataclass
class Results:
    heading: str
    # By workload and case, and then by engine.
    times: dict[tuple[str, str], dict[str, Time]] = field(default_factory=dict)
    starts: dict[str, dict[str, Start]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def table(heading: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])


def _ratios(figures: dict[str, float]) -> list[str]:
    return [f"{figures[OURS] / figures[NATIVE]:.2f}" if NATIVE in figures else ""]


def markdown(results: Results) -> str:
    shown = [it for it in ENGINES if any(it in times for times in results.times.values())]
    heading, rows, encoders = [*shown, f"{OURS} / hand-written"], [], []
    for (name, case), times in results.times.items():
        medians = {engine: it.median for engine, it in times.items()}
        rows.append([f"{name}, {case}", *(str(times.get(it, "")) for it in shown), *_ratios(medians)])
        rows[-1].append(f"{medians[OURS] / min(medians.get(WEBGPU, medians[CPU]), medians[CPU]):.2f}")
        if name in ENCODERS and NATIVE in times:
            encoders.append(medians[OURS] / medians[NATIVE])
    parts = [
        results.heading,
        "Milliseconds a run, as median (10th to 90th percentile):",
        table(["Work", *heading, f"{OURS} / the quicker provider"], rows),
    ]
    if encoders:
        mean = statistics.geometric_mean(encoders)
        parts.append(f"The ratios of the {len(encoders)} encoder cases have a geometric mean of {mean:.2f}.")
    rows = []
    for name, starts in results.starts.items():
        cells = {
            key: f"{it.open_ms:,.0f} + {it.load_ms:,.0f} + {it.first_run_ms:,.0f}; {it.peak_mib:,.0f}"
            for key, it in starts.items()
        }
        opened = {engine: it.load_ms + it.first_run_ms for engine, it in starts.items()}
        totals = {engine: it.open_ms + opened[engine] for engine, it in starts.items()}
        ratios = [*_ratios(totals), *_ratios(opened)]
        rows.append([name, *(cells.get(it, "") for it in shown), *ratios])
    if rows:
        parts += [
            "In a new process, milliseconds of opening MLX + of loading + of the first case's first run; "
            "MiB of peak memory:"
        ]
        parts += [table(["Model", *heading, "without opening MLX"], rows)]
    return "\n\n".join([*parts, *results.notes])


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 1.2 + 0.3 * len(results.times)), layout="constrained")
    axes = figure.subplots()
    for engine, marker in zip(ENGINES[1:], "oDs"):
        rows = [(row, it) for row, it in enumerate(results.times.values()) if engine in it]
        if rows:
            ratios = [it[engine].median / it[OURS].median for _, it in rows]
            axes.plot(ratios, [row for row, _ in rows], marker, label=engine)
    axes.axvline(1, color="black", linewidth=1, label=OURS)
    axes.set(xscale="log", xlabel=f"time as a multiple of {OURS}'s; further right is slower")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(results.times)), [", ".join(it) for it in results.times])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def write_into(page: Path, results: Results) -> None:
    """Replaces what stands between the page's two marks, and puts the chart beside the page."""
    draw(results, page.with_name(CHART))
    section = f"{markdown(results)}\n\n![Each engine's time as a multiple of ours]({CHART})"
    pattern = re.compile(r"(?<=<!-- suite -->\n).*(?=<!-- end of suite -->)", re.DOTALL)
    page.write_text(pattern.sub(lambda _: section + "\n", page.read_text()))
