"""Start ranks of one thread each, which talk on 127.0.0.1 alone."""

import os
import socket
import sys
from pathlib import Path
from subprocess import PIPE

ROOT = Path(__file__).parents[2]


def torchrun(count, *words):
    """Return subprocess.run's keywords for torchrun with these arguments."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"--nproc-per-node={count}", "--master-addr=127.0.0.1", f"--master-port={port}"
    own = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    return {
        "args": [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, words)],
        "env": os.environ | own,
        "stdout": PIPE,
        "stderr": PIPE,
        "text": True,
    }
