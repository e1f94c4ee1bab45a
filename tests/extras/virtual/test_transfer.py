"""transfer_to_npu changes torch for good, so it gets a process of its own."""

import subprocess
import sys

import pytest

CUDA_SCRIPT = """
import torch, torch_npu
from torch_npu.contrib import transfer_to_npu

device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
layer = torch.nn.Linear(2, 2).cuda()
made = [torch.ones(2, device="cuda"), torch.ones(2).to(device), torch.ones(2).cuda()]
made.append(torch.randn(2, device=device, generator=torch.Generator("cuda")))
with torch.device("cuda"):
    made.append(torch.ones(2))
with torch.autocast("cuda"):
    made.append(layer.to(device)(made[0]))
torch.cuda.synchronize(device)
assert isinstance(torch.Generator(), torch.Generator)
print({str(x.device) for x in made}, made[-1].dtype, made[0].is_cuda, torch.cuda.get_device_name())
torch.optim.Adam(layer.parameters()).step()
"""


@pytest.mark.long
def test_a_cuda_script_runs_after_transfer_to_npu(tmp_path):
    (tmp_path / "script.py").write_text(CUDA_SCRIPT)
    command = [sys.executable, "-m", "labkit", "emulate", tmp_path / "script.py"]
    child = subprocess.run(command, capture_output=True, text=True)
    assert (child.returncode, child.stdout) == (0, "{'npu:0'} torch.float16 True Ascend910B4\n"), (
        child.stderr
    )
