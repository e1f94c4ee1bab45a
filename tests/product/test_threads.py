"""The commands tell OpenMP's idle threads to sleep, in time for torch and the kernels to hear."""

import os
import subprocess
import sys

import pytest

# In place of becoming Jupyter, say what it would inherit.
LAB = """
import os, sys
from labkit.cli import main

def execve(path, command, environment):
    print(environment["OMP_WAIT_POLICY"], "torch" in sys.modules)
    sys.exit()

os.execve = execve
main(["lab", "--dir", sys.argv[1]])
"""


@pytest.mark.parametrize(
    ("own", "policy"), [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")]
)
def test_the_wait_policy_is_passive_unless_the_user_set_one(tmp_path, own, policy):
    environment = {key: value for key, value in os.environ.items() if key != "OMP_WAIT_POLICY"}
    command = [sys.executable, "-c", LAB, str(tmp_path)]
    output = subprocess.check_output(command, env=environment | own, text=True)
    assert output.splitlines()[-1] == f"{policy} False"
