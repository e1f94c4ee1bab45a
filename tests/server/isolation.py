"""Keep the server's process on this machine, and out of the user's home folder.

Left alone, vLLM opens a socket to a public address to learn its own, and sends usage statistics.
"""

import os
import sys

LOOPBACK = "127.0.0.1"
ALLOWED = {LOOPBACK, "::1", "localhost"}
SETTINGS = {
    "VLLM_HOST_IP": LOOPBACK,
    "MASTER_ADDR": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # or vLLM drops Triton, for want of a driver
}
_WITH_AN_ADDRESS = ("socket.bind", "socket.connect", "socket.sendto", "socket.sendmsg")
_WITH_A_NAME = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")


def isolate(folder):
    """Set the environment and guard Python's sockets. Whatever the server writes is in `folder`."""
    if "vllm" in sys.modules:
        raise RuntimeError("vLLM is already imported. Call isolate() first.")
    home = folder / "home"
    home.mkdir(exist_ok=True)
    os.chdir(home)  # vllm-ascend writes under both HOME and the working folder
    os.environ.update(SETTINGS, HOME=str(home), PYTHONPYCACHEPREFIX=str(folder / "pycache"))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode, sys.pycache_prefix = False, os.environ["PYTHONPYCACHEPREFIX"]
    sys.addaudithook(refuse_other_hosts)


def refuse_other_hosts(event, arguments):
    """Raise before a socket uses, or a resolver looks up, any host but the loopback."""
    if event in _WITH_AN_ADDRESS and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in _WITH_A_NAME:
        host = arguments[0]
    else:
        return
    if host not in ALLOWED:
        message = f"{event} was refused: {host!r} is not the loopback."
        print(message, file=sys.stderr)  # the caller may swallow the exception
        raise PermissionError(message)
