"""Run a capture's one call in a child: python -m labkit.extras.kernels.worker TARGET CAPTURE.

TARGET is a back end, whose outputs go back into the capture, or "simulate" for PyPTO's timing.
"""

import sys
from dataclasses import replace
from pathlib import Path

from labkit.ascend.backends import backend
from labkit.ascend.ops.pypto_matmul import PyptoMatmul
from labkit.extras.kernels.captures import read_capture, write_capture


def main(target: str, path: Path) -> None:
    capture = read_capture(path)
    (row,) = capture.rows
    if target == "simulate":
        import pypto

        assert isinstance(row.call, PyptoMatmul)
        row.call.run_kernel(pypto, simulate=True)
        return
    stages = backend(target).run(row.call)
    outputs = {name: stages[name] for name in row.call.outputs}
    write_capture(path, replace(capture, rows=[replace(row, outputs=outputs)]))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
