"""The child's side: python -m labkit.device.worker TARGET CAPTURE runs that capture's one call.

TARGET is a back end, whose outputs go back into the capture, or "simulate" for PyPTO's timing.
"""

import sys
from dataclasses import replace
from pathlib import Path

from labkit.backends import backend
from labkit.device.captures import read_capture, write_capture
from labkit.ops.pypto_matmul.operator import PyptoMatmul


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
