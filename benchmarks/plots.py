"""The style that all plots share, and the plot that compares load tests."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from pagemill.benchmarks.errors import BenchError
from pagemill.benchmarks.results import Result, write_atomic
from pagemill.benchmarks.units import number

# Colour-blind readers can tell these colours apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
GREY = "#6b7280"


def panels(*titles: str) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9.6, 3.4), layout="constrained")
    axes = [figure.add_subplot(1, len(titles), index + 1) for index in range(len(titles))]
    for panel, title in zip(axes, titles):
        panel.set_title(title, loc="left", fontsize=11, fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", color="#e5e7eb")
        panel.set_axisbelow(True)
    return figure, axes


def line(panel: Axes, xs: Sequence[float], ys: Sequence[float], colour: int, label: str | None = None) -> None:
    panel.plot(xs, ys, marker="os^"[colour % 3], markersize=5, color=COLOURS[colour], label=label)


def bars(panel: Axes, groups: Sequence[str], series: dict[str, list[float]], unit: str, axis: str = "") -> None:
    """Draws a bar for each series in each group, labelled with its value."""
    width = 0.76 / len(series)
    for index, (name, values) in enumerate(series.items()):
        places = [group + (index - (len(series) - 1) / 2) * width for group in range(len(groups))]
        drawn = panel.bar(places, values, width * 0.94, color=COLOURS[index], label=name)
        # A white background keeps grid lines from crossing the labels.
        backing = {"facecolor": "white", "linewidth": 0, "pad": 0}
        panel.bar_label(drawn, [number(value) for value in values], padding=3, fontsize=9, bbox=backing)
    panel.set_xticks(range(len(groups)), groups)
    panel.set(ylabel=unit, xlabel=axis, ylim=(0, (panel.dataLim.y1 or 1) * (1.3 if len(series) > 1 else 1.12)))
    if len(groups) == 1:
        panel.set_xlim(-1, 1)
    if len(series) > 1:
        panel.legend(frameon=False, fontsize=9, ncols=len(series), loc="upper left")


def fit_y(panel: Axes, headroom: float = 1.15) -> None:
    """Starts the y axis at zero, or makes it logarithmic if the values span too wide a range."""
    low, high = panel.dataLim.intervaly
    if low > 0 and high > 20 * low:
        panel.set_yscale("log")
        panel.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 3)))
        panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
        panel.yaxis.set_minor_formatter(NullFormatter())
        panel.set_ylabel(f"{panel.get_ylabel()} (log scale)")
    elif high > 0:
        panel.set_ylim(0, high * headroom)


def render(figure: Figure, kind: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=110)
    return image.getvalue()


def compare(results: Sequence[Result], path: Path) -> None:
    """Plots latency against throughput, so that rate sweeps, concurrency sweeps and different servers share axes."""
    kind = path.suffix.lower().lstrip(".")
    if kind not in ("png", "svg", "pdf"):
        raise BenchError(f"{path} must end in .png, .svg or .pdf.")
    figure, axes = panels("Time to first token (TTFT)", "Time per output token (TPOT)")
    figure.set_figheight(4 + 0.25 * len(results))
    legend = []
    for index, result in enumerate(results):
        colour = COLOURS[index % len(COLOURS)]
        every = result.experiments["load"].points if "load" in result.experiments else []
        points = [point for point in every if point.summary.output_tokens]
        if not points:
            raise BenchError(f"The result {result.label!r} has no finished load test.")
        speeds = [point.summary.output_tokens_per_second for point in points]
        for panel, name in zip(axes, ("ttft", "tpot")):
            spreads = [getattr(point.summary, name) for point in points]
            panel.plot(speeds, [spread.p50 * 1000 for spread in spreads], "o-", color=colour)
            panel.plot(speeds, [spread.p99 * 1000 for spread in spreads], "^:", color=colour, alpha=0.6)
        for point, speed in zip(points, speeds):
            place = (speed, point.summary.ttft.p50 * 1000)
            axes[0].annotate(point.load, place, (5, -10), textcoords="offset points", fontsize=8, color=colour)
        failed = sum(point.summary.failed for point in every)
        done = sum(point.summary.requests for point in every) - failed
        label = (
            f"{result.label}: {sum(point.summary.prompt_tokens for point in points) / done:.0f} tokens in, "
            f"{sum(point.summary.output_tokens for point in points) / done:.0f} out, {failed} of {done + failed} failed"
        )
        legend.append(Line2D([], [], color=colour, linewidth=4, label=label.replace("$", r"\$")))
    for panel in axes:
        panel.set(xlabel="output tokens per second", ylabel="ms", xlim=(0, panel.dataLim.x1 * 1.2))
        fit_y(panel)
    median = Line2D([], [], color=GREY, marker="o", label="median")
    tail = Line2D([], [], color=GREY, marker="^", linestyle=":", label="p99")
    axes[1].legend(handles=[median, tail], frameon=False)
    figure.legend(handles=legend, loc="outside lower left", frameon=False)
    write_atomic(path, render(figure, kind))
