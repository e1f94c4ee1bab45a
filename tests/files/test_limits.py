"""A file past a limit is refused before it is read."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

# The child reads each file with its data capped at 2 GB, and then with its address space too.
CHILD = """
import json, pathlib, resource, sys
import labkit
from labkit.explorer.inputs import given_tensor

def refusal(file):
    options = {"dtype": "uint8", "shape": "-1"} if file.suffix == ".raw" else {}
    try:
        if file.stem == "study":
            given_tensor("x", file, **options)
        else:
            labkit.load(file, **options)
    except labkit.LabError as error:
        return str(error)

for cap in (resource.RLIMIT_DATA, resource.RLIMIT_AS):
    resource.setrlimit(cap, (2 * 10**9, 2 * 10**9))
    print(json.dumps({file.name: refusal(file) for file in pathlib.Path(sys.argv[1]).iterdir()}))
"""
CAUSES = {
    "load": (20 * 2**30, "limit is 16 GiB"),
    "study": (8 * 2**30, "over the limit of 268,435,456"),
    "memory": (4 * 2**30, "memory limit"),
}


def write_hollow(stem, size):
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    array = repr({"descr": "|u1", "fortran_order": False, "shape": (size,)}).encode()
    heads = {
        ".raw": b"",
        ".atb": f"dtype=4\ndims={size}\n$End=1\n".encode(),
        ".npy": np.lib.format.magic(1, 0) + len(array).to_bytes(2, "little") + array,
        ".safetensors": len(header).to_bytes(8, "little") + header,
    }
    for suffix, head in heads.items():
        with stem.with_suffix(suffix).open("wb") as file:
            file.write(head)
            file.truncate(len(head) + size)
    torch.save(torch.ones(1, dtype=torch.uint8).expand(size), stem.with_suffix(".pt"))
    if stem.name != "memory":
        with zipfile.ZipFile(stem.with_suffix(".npz"), "w") as archive:
            archive.writestr("w.npy", heads[".npy"])


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory caps and sparse files")
def test_large_files_are_refused_under_a_memory_cap(tmp_path):
    for name, (size, _) in CAUSES.items():
        write_hollow(tmp_path / name, size)
    child = subprocess.run([sys.executable, "-c", CHILD, tmp_path], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    data_capped, all_capped = map(json.loads, child.stdout.splitlines())
    assert len(data_capped) == 17
    for file, message in data_capped.items():
        cause = CAUSES[file.partition(".")[0]][1]
        assert cause in message
        # safe_open maps the whole file to read its header.
        assert ("memory limit" if file.endswith(".safetensors") else cause) in all_capped[file]
