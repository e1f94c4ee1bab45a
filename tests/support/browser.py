"""Real JupyterLab in real Chromium, for the browser test and the slider benchmark."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

import nbformat
from playwright.sync_api import sync_playwright

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


def write_notebook(path, *sources):
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


@contextmanager
def jupyter_lab(folder, command=(sys.executable, "-m", "labkit", "lab")):
    """Start `labkit lab` on a free loopback port; yield a page and a function that opens a path."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token, home = secrets.token_hex(8), folder / ".jupyter"
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR")
    quiet = home / "@jupyterlab" / "apputils-extension" / "notification.jupyterlab-settings"
    quiet.parent.mkdir(parents=True)
    quiet.write_text('{"fetchNews": "false"}')  # or a question covers a corner of the page
    names += ("JUPYTERLAB_SETTINGS_DIR",)
    environment = os.environ | dict.fromkeys(names, str(home)) | {"JUPYTER_TOKEN": token}
    options = [
        *("--dir", str(folder), "--no-browser", f"--port={port}", "--expose-app-in-browser"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    base = f"http://127.0.0.1:{port}"
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen([*command, *options], env=environment, stdout=log, stderr=log)
    try:
        _wait_for(f"{base}/api/status?token={token}", server, folder / "server.log")
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
            context = browser.new_context(viewport={"width": 1600, "height": 1100})
            context.set_default_timeout(120_000)
            page = context.new_page()

            def visit(path, tab=page):
                tab.goto(f"{base}/{path}?token={token}&reset")
                tab.get_by_text("| Idle").wait_for()

            yield page, visit
            browser.close()
    finally:
        server.terminate()
        server.wait(60)


def command(page, name):
    page.evaluate("name => window.jupyterapp.commands.execute(name).then(() => null)", name)


def kernel(page, action):
    """Call a method of the open notebook's session, such as restartKernel or shutdown."""
    session = "window.jupyterapp.shell.currentWidget.sessionContext"
    page.evaluate(f"{session}.{action}().then(() => null)")


def settle(explorer):
    """Wait until the kernel has answered all that this explorer asked."""
    explorer.and_(explorer.page.locator("[aria-busy=false]")).wait_for()


def press(part, name):
    part.get_by_role("button", name=name, exact=True).click()


def type_into(field, text):
    field.select_text()
    field.press_sequentially(text)


def upload(slot, file):
    with slot.page.expect_file_chooser() as chooser:
        press(slot, "Upload")
    chooser.value.set_files(file)


def _wait_for(url, server, log):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        assert server.poll() is None, log.read_text()
        try:
            return opener.open(url, timeout=5).close()
        except OSError:
            time.sleep(0.2)
    raise TimeoutError(log.read_text())
