"""The guard on the server's sockets, tried against a listener of the test's own."""

import subprocess
import sys

from tests.support.needs import ROOT

SCRIPT = """
import pathlib, socket, sys
from tests.server import isolation

isolation.isolate(pathlib.Path(sys.argv[1]))
with socket.create_server(("127.0.0.1", 0)) as listener:
    socket.socket().connect(listener.getsockname())
    print("connected")
    isolation.ALLOWED.clear()
    socket.socket().connect(listener.getsockname())
"""


def test_only_an_allowed_address_is_reached(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "connected\n"
    assert "PermissionError: socket.connect was refused" in done.stderr
