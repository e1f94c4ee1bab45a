"""Ask the real server whether it loads an export, and what it then holds on a card.

    python -m tests.server.loading FOLDER... [--cards N] [--ep] [--chip CHIP]

LABKIT_SERVER names the environment that `install.sh` made.
"""

import argparse
import atexit
import json
import os
import subprocess
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Load:
    """What came of loading one export, with the tensors of its fullest card."""

    message: str = ""  # the server's own exception, if it refused
    traceback: str = field(default="", repr=False)
    # The kind (parameter, buffer or attribute), dtype, shape and bytes of each, by its name.
    tensors: dict[str, dict] = field(default_factory=dict, repr=False)

    @property
    def loaded(self):
        return not self.message

    @property
    def weights(self):
        """Return the bytes by tensor, without buffers such as the rotary tables."""
        return {name: t["bytes"] for name, t in self.tensors.items() if t["kind"] != "buffer"}


def load(folders, cards=1, ep=False, chip="A2", **options):
    """Return a Load for each folder. `options` are further arguments of vLLM's engine."""
    loads = []
    for folder in folders:
        request = {"folder": str(Path(folder).resolve()), "cards": cards, "ep": ep}
        request["options"] = options
        # The last rank reads each tensor's end, so it is the one to find a tensor too short.
        result = _ask(chip, request | {"rank": cards - 1})
        if result.loaded and ep and cards > 1:  # the first takes an expert that is left over
            result = _ask(chip, request | {"rank": 0})
        loads.append(result)
    return loads


def _ask(chip, request):
    server = _server(chip)
    print(json.dumps(request), file=server.stdin, flush=True)
    answer = json.loads(server.stdout.readline() or '{"broken": "Its process has ended."}')
    if "broken" in answer:
        raise RuntimeError(
            f"The server gave no verdict on {request['folder']}. {answer['broken']}\n"
            f"{_log(chip)} ends:\n{_log(chip).read_text()[-3000:]}"
        )
    return Load(**answer)


def _log(chip):
    return Path(os.environ["LABKIT_SERVER"], f"{chip}-{os.getpid()}.log")


@cache
def _server(chip):
    """Start the process for a chip. It serves every later call, since importing vLLM is slow."""
    python = Path(os.environ["LABKIT_SERVER"], "bin", "python").absolute()
    with _log(chip).open("w") as log:
        server = subprocess.Popen(
            [python, "-m", "tests.server.rank", chip],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
    atexit.register(server.communicate)
    return server


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print a line of JSON for each folder.")
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--cards", type=int, default=1)
    parser.add_argument("--ep", action="store_true")
    parser.add_argument("--chip", default="A2")
    for result in load(**vars(parser.parse_args())):
        print(json.dumps(asdict(result)))
