"""Real JupyterLab in Chromium, started by `labkit lab`."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import labkit
from tests.support.browser import (
    CHROMIUM,
    command,
    jupyter_lab,
    kernel,
    press,
    settle,
    type_into,
    upload,
    write_notebook,
)
from tests.support.needs import tool

TUNING = Path(__file__).parents[1] / "stored" / "tuning-v1.json"
# Records the picture's height on every frame. It would be 0 with no image, or a replaced one.
WATCH = """picture => {
  window.seen = new Set();
  const look = () => {
    window.seen.add(picture.offsetHeight);
    requestAnimationFrame(look);
  };
  look();
}"""
# What each control shows, by its setting. A slider gives its typed value, and then its handle's.
SHOWN = """explorer => Object.fromEntries([...explorer.querySelectorAll(".labkit-control")].map(
  control => [
    control.dataset.place.replace("control:", ""),
    [...control.querySelectorAll("input, select")].reverse().map(
      input => input.type === "checkbox" ? input.checked : input.value
    ),
  ]
))"""

LAB_STUDIES = sorted(
    file.stem for file in Path(labkit.__file__).with_name("studies").glob("[a-z]*.py")
)
# Scrolls the notebook to the figure, and names what of it and its controls is then out of view.
OUT_OF_VIEW = """explorer => {
  const [side, picture] = [".labkit-side", ".labkit-picture"].map(s => explorer.querySelector(s));
  side.scrollIntoView({ block: "start" });
  const room = explorer.closest(".jp-WindowedPanel-outer").getBoundingClientRect();
  const outside = node => {
    const { top, bottom, right } = node.getBoundingClientRect();
    return top < room.top - 1 || bottom > room.bottom + 1 || right > room.right;
  };
  const shown = [side, picture].filter(node => !node.hidden);  // timing has no figure here
  const faults = shown.filter(outside).map(node => node.className);
  if (side.scrollWidth > side.clientWidth) faults.push("the controls are cut at the side");
  if (picture.width < 0.97 * picture.naturalWidth) faults.push("the picture is shrunk");
  return faults;
}"""
WITHOUT_TOOLTIP = """explorer => [...explorer.querySelectorAll(
  "input:not([type=file]), select, textarea, button, summary"
)].filter(node => ["", "undefined"].includes(node.title)).map(node => node.outerHTML)"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    tool(CHROMIUM, "needs Chromium on the PATH")
    folder = tmp_path_factory.mktemp("lab")
    with jupyter_lab(folder) as (page, visit):
        yield folder, page.context, visit


@pytest.fixture
def tab(lab):
    page = lab[1].new_page()
    yield page
    page.close()


@pytest.fixture
def run(lab, tab, request):
    """Open and run a notebook of one cell, and return its explorers."""
    folder, _, visit = lab

    def run(source, before=lambda: None):
        write_notebook(folder / f"{request.node.name}.ipynb", f"import labkit\n{source}")
        visit(f"lab/tree/{request.node.name}.ipynb", tab)
        before()
        command(tab, "notebook:run-all-cells")
        return tab.locator(".labkit-explorer")

    yield run
    kernel(tab, "shutdown")


def download(explorer, kind):
    with explorer.page.expect_download() as waiting:
        press(explorer, kind)
    assert waiting.value.suggested_filename.endswith(f".{kind.lower()}")
    return waiting.value.path().read_text()


def test_drag_pin_download_upload_and_paste(run, tab, tmp_path):
    np.save(tmp_path / "上传.npy", np.ones((1500, 1024)))  # over the 10 MiB of one message
    np.save(tmp_path / "<b>small.npy", np.ones((2, 3), np.int8))
    (tmp_path / "broken.npy").write_bytes(b"\x93NUMPY")
    explorer = run("labkit.explore('error', clip=0.875)")
    picture = explorer.locator(".labkit-picture")
    settle(explorer)
    before = picture.screenshot()
    picture.evaluate(WATCH)

    track = explorer.get_by_role("slider", name="Bits").bounding_box()
    middle = track["y"] + track["height"] / 2
    tab.mouse.move(track["x"] + track["width"] - 5, middle)
    tab.mouse.down()
    tab.mouse.move(track["x"] + 8 + (track["width"] - 16) * 3 / 14, middle, steps=50)  # 2 to 16
    tab.get_by_text("labkit.explore('error', bits=5, clip=0.875)").wait_for()
    assert picture.screenshot() != before  # while the button is still down
    tab.mouse.up()
    (height,) = tab.evaluate("[...window.seen]")
    assert height > 300 and tab.locator(".jp-OutputArea img:visible").count() == 1

    press(explorer, "Pin")
    explorer.get_by_label("Format").select_option("fp4")
    figure = download(explorer, "SVG")
    assert "x as int5" in figure and "x as e2m1" in figure and "Format int → fp4" in figure
    assert json.loads(download(explorer, "JSON"))["pinned"]["settings"]["bits"] == 5
    press(explorer, "Unpin")

    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.get_by_text("Your own files").click()
    slot = explorer.locator(".labkit-slot-x")
    upload(slot, tmp_path / "上传.npy")
    slot.get_by_text("上传.npy (float64 1500x1024)").wait_for()
    assert "上传.npy (float64 1500x1024)" in download(explorer, "CSV")
    assert picture.evaluate("picture => picture.width / picture.naturalWidth") > 0.95
    slot.get_by_label("Dtype").fill("fp16")
    slot.get_by_label("Dtype").press("Enter")
    slot.get_by_label("Path").fill(str(tmp_path / "<b>small.npy"))
    press(slot, "Load")  # before the kernel has emptied Dtype, which is not this file's
    settle(explorer)
    assert slot.get_by_text("<b>small.npy (int8 2x3)").count() == 1

    upload(slot, tmp_path / "broken.npy")
    on_top = """alert => {
      const { x, y, width, height } = alert.getBoundingClientRect();
      const seen = at => alert.contains(document.elementFromPoint(x + width / 2, y + at));
      return seen(2) && seen(height - 2);
    }"""
    assert slot.get_by_role("alert").evaluate(on_top) and tab.locator(".labkit-stale").count()
    press(slot, "Dismiss")
    explorer.locator(".labkit-frame:not(.labkit-stale)").wait_for()

    slot.get_by_label("Paste").fill("tensor([[1.5, 2.0],\n        [3.0, 4.0],\n  [5.0, 6.0]])")
    slot.get_by_label("Paste").press("Tab")
    slot.get_by_text("3x2)").wait_for()
    saved = []
    tab.on("download", lambda file: saved.append(file.suggested_filename))
    explorer.get_by_label("Include my data").check()
    with tab.expect_download(lambda file: file.suggested_filename.endswith(".json")):
        press(explorer, "JSON")
    assert sorted(Path(name).suffix for name in saved) == [".json", ".safetensors"]


def test_the_buttons_work_in_a_browser_so_slow_that_anywidget_gives_up(run, tab, tmp_path):
    np.save(tmp_path / "small.npy", np.ones((2, 3), np.int8))
    devtools, faults = tab.context.new_cdp_session(tab), []
    tab.on("pageerror", lambda error: faults.append(error.message))

    def slow_down():
        devtools.send("Emulation.setCPUThrottlingRate", {"rate": 6})
        # What throttling is enough depends on the machine, so the 2 s are cut short as well.
        tab.evaluate("""() => {
          const timeout = AbortSignal.timeout;
          AbortSignal.timeout = (ms) => timeout.call(AbortSignal, ms === 2000 ? 0 : ms);
        }""")

    source = f"display(labkit.explore('error'), labkit.explore('tune', tuning={str(TUNING)!r}))"
    error, tune = (explorers := run(source, slow_down)).first, explorers.nth(1)
    assert "spec" in yaml.safe_load(download(tune, "YAML"))
    assert any("Failed to initialize model" in fault for fault in faults)
    error.get_by_text("Your own files").click()
    upload(error.locator(".labkit-slot-x"), tmp_path / "small.npy")
    error.get_by_text("small.npy (int8 2x3)").wait_for()
    assert "small.npy (int8 2x3)" in download(error, "CSV")
    devtools.detach()


def test_no_control_shows_a_value_that_the_figure_does_not_use(run, tab):
    source = "display(*map(labkit.explore, ['error', 'fixpipe', 'matmul']))"
    error, fixpipe, matmul = map(run(source).nth, range(3))

    def used(explorer):
        """Return the settings of the figure, once every control is seen to show them."""
        settle(explorer)
        shown = explorer.evaluate(SHOWN)
        settings = json.loads(download(explorer, "JSON"))["settings"]
        for name, (value, *handle) in shown.items():
            assert type(settings[name])(value) == settings[name], name
            for at in map(float, handle):
                doubled = round(2 ** min(at, 99))
                assert pytest.approx(settings[name]) in (at, 10 ** min(at, 99), doubled), name
        return settings

    type_into(bits := error.get_by_label("Bits, typed"), "6")
    bits.press("Tab")
    assert used(error)["bits"] == 6
    type_into(bits, "5")
    error.locator(".labkit-picture").click()
    assert used(error)["bits"] == 5
    for refused in ("17", "4.5", "many"):
        type_into(bits, refused)
        bits.press("Enter")
        error.get_by_role("alert").get_by_text(f"bits is '{refused}'").wait_for()
        assert used(error)["bits"] == 5
    type_into(bits, "3")
    press(error, "Reset")
    assert used(error)["bits"] == 8 and error.get_by_role("alert").count() == 0

    for name, value in (("bias", 1234), ("scale", 0.00390625)):
        type_into(field := fixpipe.locator(f".labkit-{name} .labkit-readout"), str(value))
        field.press("Tab")
        settle(fixpipe)
        assert used(fixpipe)[name] == value or fixpipe.get_by_text(f"{name} is '{value}'").count()
    for slider in fixpipe.get_by_role("slider").all():
        slider.press("ArrowLeft")
    fixpipe.locator(".labkit-relu input").check()
    assert used(fixpipe)["relu"]
    fixpipe.locator(".labkit-presets button").first.click()
    used(fixpipe)

    matmul.locator(".labkit-advice").get_by_role("button", name="Use rotation: +").click()
    assert used(matmul)["rotate"]


def test_a_laptop_shows_each_figure_beside_its_controls_and_each_has_a_tooltip(run, tab):
    tab.set_viewport_size({"width": 1280, "height": 720})
    calls = [f"explore({study!r})" for study in LAB_STUDIES] + [
        "explore('matmul', x_quantizer=q, weight_quantizer=lambda weight: weight.half().float())",
        "sweep('error', over={'bits': [4, 6, 8]})",
        "explore('matmul', rotate=True, pinned=labkit.explore('matmul'))",
    ]
    lines = ["q = labkit.Quantizer('e3m4')", *(f"display(labkit.{call})" for call in calls)]
    explorers = run("\n".join(lines))
    for place, call in enumerate(calls):
        settle(explorer := explorers.nth(place))
        assert explorer.evaluate(OUT_OF_VIEW) == [], call
        assert explorer.evaluate(WITHOUT_TOOLTIP) == [], call
    formats = explorers.nth(len(LAB_STUDIES)).get_by_label("Weight: format, typed")
    assert formats.input_value() == "<lambda>()"

    picture = explorer.locator(".labkit-picture")
    before = picture.screenshot()
    press(explorer, "More panels (1/2)")
    explorer.get_by_text("More panels (2/2)").wait_for()
    assert picture.screenshot() != before and explorer.evaluate(OUT_OF_VIEW) == []


def test_the_controls_alone_make_the_figure_for_a_paper(run, tab, tmp_path):
    tab.set_viewport_size({"width": 1280, "height": 720})
    explorer = run("labkit.explore('matmul')")

    def field(label):
        settle(explorer)
        return explorer.get_by_label(label, exact=True)

    def enter(label, text):
        type_into(field(label), text)
        field(label).press("Enter")

    def setting(name):
        settle(explorer)
        return explorer.locator(f'[data-place="control:{name}"]')

    setting("data").locator("select").select_option("normal")
    enter("M, typed", "16")
    enter("N, typed", "32")
    explorer.get_by_text("Sweep", exact=True).click()
    setting("recipe").locator("select").select_option("w8a8-dynamic")
    enter("Case", "int8")
    setting("recipe").locator("select").select_option("custom")
    for operand in ("x_quantizer", "weight_quantizer"):
        type_into(bits := setting(f"{operand}.bits").get_by_role("textbox"), "6")
        bits.press("Enter")
    enter("Case", "int6")
    enter("Case", "a slip")
    press(explorer, "Remove a slip")
    for operand in ("x_quantizer", "weight_quantizer"):
        type_into(typed := setting(f"{operand}.format").get_by_role("textbox"), "e3m4")
        typed.press("Enter")
    enter("Case", "e3m4")
    field("Setting").select_option("k")
    field("Values").first.fill("64, 256, 1024")
    field("Y axis").select_option("median_token_sqnr_db")
    field("Seeds").fill("5")
    press(explorer, "Run sweep")
    field("Width (in)").fill("3.3")
    field("With text").uncheck()
    assert explorer.get_by_role("alert").all_inner_texts() == []
    with tab.expect_download() as waiting:
        press(explorer, "PDF")

    def both(format, **more):
        return {
            "x_quantizer": labkit.Quantizer(format, granularity="token", **more),
            "weight_quantizer": labkit.Quantizer(format, granularity="channel", **more),
            "dtype": "own",  # picking custom keeps the cast of the recipe on screen
        }

    cases = {"int8": {"recipe": "w8a8-dynamic"}, "int6": both("int", bits=6), "e3m4": both("e3m4")}
    sweep = labkit.sweep(
        "matmul", over={"k": [64, 256, 1024]}, data="normal", m=16, n=32, cases=cases, seeds=5,
        y="median_token_sqnr_db",
    )  # fmt: skip
    sweep.export(tmp_path / "paper.pdf", width=3.3, text=False)
    sweep.close()
    assert waiting.value.path().read_bytes() == (tmp_path / "paper.pdf").read_bytes()


def test_many_explorers_appear_and_say_why_they_have_stopped(run, tab, lab, request):
    explorers = run("for _ in range(24):\n    display(labkit.explore('tiles'))")
    explorers.nth(23).locator(".labkit-picture").wait_for()
    assert explorers.locator(".labkit-frame:not(.labkit-stale) img[src]").count() == 24

    other = tab.context.new_page()
    lab[2](f"lab/workspaces/other/tree/{request.node.name}.ipynb", other)
    other.locator(".jp-Cell .cm-content").first.fill("labkit.explore('tiles')")
    command(other, "notebook:run-all-cells")
    explorers.last.get_by_text("its cell was run again").wait_for()
    assert explorers.last.locator(".labkit-stale img").is_visible()

    settle(second := other.locator(".labkit-explorer"))
    kernel(tab, "restartKernel")
    second.get_by_text("has stopped or restarted. Run the cell again").wait_for()
    assert second.get_by_role("button", name="Reset").is_disabled()
    assert second.locator(".labkit-stale").count() == 1
    other.close()


def test_a_notebooks_link_opens_the_glossary_rendered(lab, tab):
    _, _, visit = lab
    visit("lab/tree/01-start-here.ipynb", tab)
    tab.get_by_role("link", name="glossary").first.click()
    row = tab.locator(".jp-MarkdownViewer tr", has_text="矩阵计算单元")
    assert row.locator("td").first.inner_text() == "Cube unit"
