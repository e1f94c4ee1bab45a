"""Real JupyterLab in Chromium, started by `labkit lab`."""

import json

import numpy as np

from tests.support.browser import CHROMIUM, command, jupyter_lab, write_notebook
from tests.support.needs import tool

# Records the picture's height on every frame. It would be 0 with no image, or a replaced one.
WATCH = """picture => {
  window.seen = new Set();
  const look = () => {
    window.seen.add(picture.offsetHeight);
    requestAnimationFrame(look);
  };
  look();
}"""


def download(page, kind):
    with page.expect_download() as waiting:
        page.get_by_role("button", name=kind, exact=True).click()
    assert waiting.value.suggested_filename == f"error.{kind.lower()}"
    return waiting.value.path()


def test_drag_pin_download_and_upload(tmp_path):
    tool(CHROMIUM, "needs Chromium on the PATH")
    write_notebook(tmp_path / "try.ipynb", "import labkit\nlabkit.explore('error', clip=0.875)")
    np.save(tmp_path / "上传.npy", np.ones((1500, 1024)))  # over the 10 MiB of one message
    np.save(tmp_path / "small.npy", np.ones((2, 3), np.int8))
    with jupyter_lab(tmp_path) as (page, visit):
        visit("lab/tree/try.ipynb")
        command(page, "notebook:run-all-cells")
        picture = page.locator(".labkit-picture").first
        picture.wait_for()
        page.wait_for_timeout(500)
        before = picture.screenshot()
        picture.evaluate(WATCH)

        track = page.locator(".labkit-bits .noUi-base").bounding_box()
        page.locator(".labkit-bits .noUi-handle").hover()
        page.mouse.down()
        page.mouse.move(track["x"] + track["width"] / 2, track["y"], steps=50)
        page.get_by_text("labkit.explore('error', bits=5, clip=0.875)").wait_for()
        page.wait_for_timeout(1000)
        assert picture.screenshot() != before  # while the button is still down
        page.mouse.up()
        (height,) = page.evaluate("[...window.seen]")
        assert height > 300
        assert page.locator(".jp-OutputArea img:visible").count() == 1

        page.get_by_role("button", name="Pin", exact=True).click()
        page.locator(".labkit-format select").select_option("fp4")
        page.get_by_text("format='fp4'").wait_for()
        figure = download(page, "SVG").read_text()
        assert "x as int5" in figure and "x as e2m1" in figure and "Format int → fp4" in figure
        assert json.loads(download(page, "JSON").read_text())["pinned"]["settings"]["bits"] == 5
        page.get_by_role("button", name="Unpin").click()

        page.get_by_text("Your own files").click()
        slot = page.locator(".labkit-slot-x")
        with page.expect_file_chooser() as chooser:
            slot.get_by_role("button", name="Upload", exact=True).click()
        chooser.value.set_files(tmp_path / "上传.npy")
        slot.get_by_text("上传.npy (float64 1500x1024)").wait_for()
        assert "上传.npy (float64 1500x1024)" in download(page, "CSV").read_text()
        slot.get_by_label("Path").fill(str(tmp_path / "small.npy"))
        slot.get_by_label("Path").press("Enter")
        slot.get_by_text("small.npy (int8 2x3)").wait_for()

        page.set_viewport_size({"width": 1280, "height": 720})
        page.wait_for_timeout(500)
        assert picture.evaluate("picture => picture.width / picture.naturalWidth") > 0.95
