"""Draws KL against size."""

import io
import warnings
from collections.abc import Collection, Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Literal, NamedTuple

from jobs.releases.markdown import one_line, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NOISE = 1e-4  # The axis is linear below this, since a lossless variant's KL is zero.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Safe for colour-blind eyes.
# Above right and below left come first, since the curves fall from left to right.
_LABEL_OFFSETS = [(7 * side, rise * side) for rise in (7, -7, 18, -18, 29, -29) for side in (1, -1)]


class Point(NamedTuple):
    label: str
    size: int  # In bytes.
    kl: float
    error: float = 0.0


def _label(axes: "Axes", labels: Sequence[tuple[str, tuple[float, float], str]]) -> None:
    """Put each label in the first place near its point that covers no other label or point."""
    from matplotlib.transforms import Bbox

    taken = [Bbox([spot, spot]).padded(7) for spot in axes.transData.transform([xy for _, xy, _ in labels])]
    taken += [legend.get_window_extent()] if (legend := axes.get_legend()) else []
    for label, xy, colour in sorted(labels, key=lambda each: -each[1][1]):
        note = axes.annotate(label, xy, (0, 0), textcoords="offset points", size=8, color=colour, va="center")
        for offset in [*_LABEL_OFFSETS, _LABEL_OFFSETS[0]]:
            side: Literal["left", "right"] = "left" if offset[0] > 0 else "right"
            note.set(position=offset, horizontalalignment=side)
            box = note.get_window_extent()
            if not box.count_overlaps(taken) and all(axes.bbox.contains(*at) for at in box.get_points()):
                break
        taken.append(box)


def _set_scales(axes: "Axes", points: Sequence[Point]) -> None:
    from matplotlib import ticker

    lowest, highest = min(point.kl for point in points), max(point.kl + point.error for point in points)
    if lowest < _NOISE:
        axes.set_yscale("symlog", linthresh=_NOISE, linscale=0.5)
        axes.set_ylim(-_NOISE / 3, 2 * max(highest, _NOISE))
    else:
        axes.set_yscale("log")
        axes.set_ylim(lowest / 1.8, highest * 1.8)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if highest < 500 * lowest else (1,)))
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.margins(x=0.12)


def plot_kl_against_size(
    series: Mapping[str, Sequence[Point]], title: str, *, lines: bool | Collection[str] = False
) -> bytes:
    """Return a PNG, with a legend if there are several series. `lines` joins all, or those it names."""
    from matplotlib import style  # Slow to import, and most runs draw nothing.
    from matplotlib.figure import Figure

    everything = [point for points in series.values() for point in points]
    unit, unit_bytes = ("GiB", 2**30) if max(point.size for point in everything) >= 2**30 else ("MiB", 2**20)
    # The machine's matplotlibrc must not change the bytes, nor a name's dollar signs start a formula.
    with style.context(["default", {"text.parse_math": False}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(8, 4.8), dpi=130, layout="constrained")
        axes, handles, labels = figure.subplots(), [], []
        for (kind, points), colour, marker in zip(series.items(), cycle(_COLOURS), cycle("os^Dv")):
            points = sorted(points, key=lambda point: point.size)
            sizes, kls = [point.size / unit_bytes for point in points], [point.kl for point in points]
            errors, line = (
                [point.error for point in points],
                "-" if lines is True or kind in (lines or ()) else "",
            )
            drawn = axes.errorbar(sizes, kls, errors, fmt=marker + line, color=colour, lw=1, capsize=2)
            handles.append(drawn)
            names = [shortened(one_line(point.label), 32) for point in points]
            labels += [(name, (x, y), colour) for name, x, y in zip(names, sizes, kls, strict=True)]
        _set_scales(axes, everything)
        axes.set(xlabel=f"Size ({unit})", ylabel="Mean KL from the source (nats; lower is closer)")
        axes.set_title(shortened(one_line(title), 80))
        axes.grid(alpha=0.25)
        if len(series) > 1:
            axes.legend(handles, list(map(one_line, series)), loc="best")
        figure.draw_without_rendering()  # Fixes the layout, which placing the labels depends on.
        figure.set_layout_engine("none")
        _label(axes, labels)
        figure.savefig(png := io.BytesIO(), format="png", metadata={"Software": None})
    return png.getvalue()
