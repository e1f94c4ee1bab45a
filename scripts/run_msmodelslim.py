"""Run msModelSlim on a CPU, with its own Python: python scripts/run_msmodelslim.py quant ..."""

import runpy

import torch

if __name__ == "__main__":
    # Without this, iter_smooth stops on mixed dtypes in a bfloat16 model.
    torch.set_autocast_enabled("cpu", True)
    runpy.run_module("msmodelslim.cli", run_name="__main__", alter_sys=True)
