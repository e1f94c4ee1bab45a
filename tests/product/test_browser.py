"""Real JupyterLab in Chromium, started by `labkit lab`."""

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


def test_drag_download_upload_and_reopen(tmp_path):
    tool(CHROMIUM, "needs Chromium on the PATH")
    write_notebook(tmp_path / "try.ipynb", "import labkit\nlabkit.explore('error', clip=0.875)")
    np.save(tmp_path / "上传.npy", np.ones((1500, 1024)))  # over the 10 MiB of one message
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

        with page.expect_download() as waiting:
            page.get_by_role("button", name="SVG", exact=True).click()
        assert waiting.value.suggested_filename == "error.svg"
        assert "Quantization error of x as int5" in waiting.value.path().read_text()

        page.get_by_text("Your own files").click()
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Upload", exact=True).click()
        chooser.value.set_files(tmp_path / "上传.npy")
        page.get_by_text("labkit.explore('error', x=x").wait_for()
        with page.expect_download() as waiting:
            page.get_by_role("button", name="CSV", exact=True).click()
        assert "上传.npy (float32 1500x1024)" in waiting.value.path().read_text()

        command(page, "docmanager:save")
        page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        visit("lab/tree/try.ipynb")
        page.locator(".jp-OutputArea img:visible").wait_for()
        assert page.get_by_text("model not found").count() == 0
