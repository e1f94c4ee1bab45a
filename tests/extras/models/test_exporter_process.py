"""The exporter's process runs alone, and ends with labkit. A script stands in for the tool."""

import json
import os
import select
import signal
import subprocess
import sys

import pytest

from labkit.extras.models.exporter import running

# As torchrun's local_elastic_agent.py sets them, and then those of MPI that accelerate reads.
OF_A_RANK = """RANK LOCAL_RANK GROUP_RANK ROLE_RANK ROLE_NAME WORLD_SIZE LOCAL_WORLD_SIZE
GROUP_WORLD_SIZE ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID
TORCHELASTIC_USE_AGENT_STORE PMI_SIZE OMPI_COMM_WORLD_SIZE MV2_COMM_WORLD_SIZE MPI_LOCALRANKID"""
KEPT = {"ASCEND_RT_VISIBLE_DEVICES", "OMP_NUM_THREADS", "ASCEND_HOME_PATH"}

PARENT = """
from pathlib import Path
from labkit.extras.models.exporter.running import _run
_run(["cpu"], [Path.cwd()], Path.cwd(), Path("log"), "Exporting")
"""
# The tool and a worker of its own hold a pipe open for as long as either lives.
TOOL = """
import subprocess, time
alive = open("alive", "w")
subprocess.Popen(["sleep", "60"], stdout=alive)
print("started", file=alive, flush=True)
time.sleep(60)
"""


def test_the_tool_is_not_told_of_a_job_s_ranks(tmp_path, monkeypatch):
    given = {*OF_A_RANK.split(), *KEPT}
    for name in given:
        monkeypatch.setenv(name, "2")
    script = tmp_path / "tool.py"
    script.write_text("import json, os; print(json.dumps(list(os.environ)))")
    monkeypatch.setattr(running, "_LAUNCH", script)
    (tmp_path / "export").mkdir()
    (tmp_path / "export/weights.safetensors").touch()
    said = running._run(["cpu"], [], tmp_path, tmp_path / "log", "Exporting")
    assert given & set(json.loads(said)) == KEPT


@pytest.mark.long
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_the_tool_and_its_workers_end_with_a_killed_parent(tmp_path, stop):
    (tmp_path / "msmodelslim").mkdir()
    (tmp_path / "msmodelslim/__init__.py").touch()
    (tmp_path / "msmodelslim/cli.py").write_text(TOOL)
    os.mkfifo(tmp_path / "alive")
    with open(os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as alive:
        with subprocess.Popen([sys.executable, "-c", PARENT], cwd=tmp_path) as parent:
            select.select([alive], [], [], 120)
            parent.send_signal(stop)
        assert alive.read(8) == b"started\n"
        select.select([alive], [], [], 10)
        assert alive.read() == b""  # it would be None while a process held the pipe
