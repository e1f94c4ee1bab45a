"""From a slider's move to new pixels, in real JupyterLab, compute included."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import labkit
from benchmarks.measure import Row, faster
from tests.support.browser import command, jupyter_lab, write_notebook

# A slider of each study, with values that a drag passes. None is in a cache when it is reached.
SLIDERS = {
    "error": ("clip", [n / 100 for n in range(95, 60, -2)]),
    "scales": ("bits", [7, 6, 5, 4, 3, 2, 8] * 2 + [7, 6, 5, 4]),
    "matmul": ("smooth", [n / 20 for n in range(1, 19)]),
    "custom matmul": ("smooth", [n / 20 for n in range(1, 19)]),
}
CUSTOM = {"recipe": "custom", "x_quantizer.bits": 6, "weight_quantizer.bits": 5}
# It waits on events: polling would keep the browser busy on a core that the kernel needs.
_MOVE = """async ([cell, selector, value]) => {
  const root = document.querySelectorAll('.jp-CodeCell')[cell];
  root.querySelector(selector).scrollIntoView({block: 'center'});
  await new Promise(done => setTimeout(done, 250));
  const start = performance.now(), loaded = new Promise((done, fail) => {
    root.addEventListener('load', event => done(event.target), {capture: true, once: true});
    setTimeout(() => fail(new Error('no new picture')), 20000);
  });
  const slider = root.querySelector(selector + ' :is(.noUi-target, [type=range])');
  if (slider.noUiSlider) slider.noUiSlider.set(value);
  else Object.assign(slider, {value}).dispatchEvent(new Event('input'));
  await (await loaded).decode();
  await new Promise(requestAnimationFrame);
  return performance.now() - start;
}"""


def _opening(name: str) -> tuple[str, dict[str, Any]]:
    return ("matmul", CUSTOM) if name == "custom matmul" else (name, {})


def with_labkit(name: str, **inputs: Any) -> Any:
    study, settings = _opening(name)
    return labkit.explore(study, **settings, **inputs)


def with_interact(name: str) -> None:
    """The same study the usual way: a function of the slider that computes and plots."""
    import ipywidgets
    from matplotlib import pyplot

    from labkit.explorer.drawing.canvas import Canvas
    from labkit.explorer.drawing.style import styled
    from labkit.explorer.view import View
    from labkit.studies import study_named

    setting, values = SLIDERS[name]
    # It keeps labkit's caches, so the ratio credits the drawing alone.
    study, settings = _opening(name)
    view = View(study_named(study), **settings)

    def plot(value: float) -> None:
        view.update(**{setting: value})
        Canvas(pyplot.figure()).draw(view.sheet())
        with styled():
            pyplot.show()

    start = getattr(view.settings, setting)
    whole = isinstance(values[0], int)
    slider = (
        ipywidgets.IntSlider(start, 2, 8)
        if whole
        else ipywidgets.FloatSlider(start, min=0, max=1, step=0.01)
    )
    ipywidgets.interact(plot, value=slider)


def on_large_layer(name: str) -> Any:
    torch.manual_seed(0)
    x, weight = torch.randn(512, 4096), torch.randn(4096, 4096) / 64
    x[:, ::500] *= 30
    # The one-tensor studies get the larger of the two.
    own = {"x": x.bfloat16()} if name.endswith("matmul") else {}
    return with_labkit(name, weight=weight.bfloat16(), **own)


def rows() -> Iterator[Row]:
    root = Path(__file__).parents[1]
    start = f"import sys; sys.path.insert(0, {str(root)!r}); from benchmarks.sliders import *"
    with TemporaryDirectory() as folder, jupyter_lab(Path(folder)) as (page, visit):
        for name, (setting, values) in SLIDERS.items():
            cells = [
                f"{call}({name!r})" for call in ("with_labkit", "with_interact", "on_large_layer")
            ]
            notebook = f"{name.replace(' ', '-')}.ipynb"
            write_notebook(Path(folder, notebook), start, *cells)
            visit(f"lab/tree/{notebook}")
            command(page, "notebook:run-all-cells")
            page.locator(".jp-OutputArea img:visible").nth(2).wait_for()
            page.wait_for_timeout(2000)
            selectors = {1: f".labkit-{setting}", 2: ".widget-slider", 3: f".labkit-{setting}"}
            moves = [
                [page.evaluate(_MOVE, [*where, v]) for where in selectors.items()] for v in values
            ]
            ours, usual, large = (
                statistics.median(times[2:]) for times in zip(*moves, strict=True)
            )
            command(page, "docmanager:save")
            yield faster(f"`{name}` explorer, {setting} slider", ours, "`interact`", usual, 5)
            beside = f"default data, {ours:.0f} ms"
            yield Row(
                "The same on a 512×4096×4096 layer",
                f"{large:.0f} ms",
                beside,
                large / ours,
                3,
                False,
            )
