"""One look for every figure, whatever the user's own matplotlib settings are."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager

from labkit.torch_defaults import standard_defaults

# Okabe and Ito's palette, which people with any common colour blindness can tell apart. Its
# vermilion reads as orange, so a darker red takes its place: figures name that colour in words.
BLUE, ORANGE, GREEN, RED, PURPLE = "#0072B2", "#E69F00", "#009E73", "#C4122F", "#CC79A7"
INK, GREY, PALE, GRID = "#222222", "#767676", "#C8C8C8", "#E8E8E8"
HEAT = "viridis"
FONT_SIZE, SMALL = 9, 8.5  # points; on screen, 12.5 and 11.8 pixels
LEAST_POINTS = 7.05  # on paper: journals ask for letters of 7 points or more
DPI = 100  # on screen

# With JupyterLab's subshells, two widgets can draw at once, and matplotlib's settings are global.
DRAWING = threading.RLock()
_CHINESE = (
    "Noto Sans CJK",
    "Source Han Sans",
    "WenQuanYi",
    "PingFang",
    "Microsoft YaHei",
    "SimHei",
)
_STYLE = {
    **dict.fromkeys(
        ("font.size", "axes.labelsize", "xtick.labelsize", "ytick.labelsize"), FONT_SIZE
    ),
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
    **dict.fromkeys(("figure.facecolor", "axes.facecolor", "savefig.facecolor"), "white"),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.grid", "text.usetex"), False),
    "axes.edgecolor": GREY,
    "legend.fontsize": SMALL,
    "lines.linewidth": 1.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.bbox": "standard",
    "svg.fonttype": "none",  # text stays text
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],  # for an SVG's viewer to fall back on
    "svg.hashsalt": "labkit",
    "text.parse_math": False,  # a $ in a tensor's name is a dollar sign
}


@contextmanager
def styled() -> Iterator[None]:
    """Hold the drawing lock, with labkit's matplotlib settings and torch's standard defaults."""
    settings: Any = _STYLE | {"font.family": _families()}
    with DRAWING, standard_defaults(), matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


@cache
def _families() -> list[str]:
    names = sorted(
        {font.name for font in font_manager.fontManager.ttflist}, key=lambda n: "SC" not in n
    )
    return ["DejaVu Sans", *[name for name in names if name.startswith(_CHINESE)][:1], "sans-serif"]
