"""A layer under the commands' thread default, against one thread, with every core kept busy."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

import labkit
from benchmarks.measure import Row, in_child, interleaved
from labkit.cli import set_default_environment

LAYERS = 5  # enough to span several of the scheduler's time slices
# It ends by itself, should the benchmark be killed.
SPIN = "import time\nend = time.monotonic() + 20\nwhile time.monotonic() < end: pass"


@contextlib.contextmanager
def busy_cores(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            child = subprocess.Popen([sys.executable, "-c", SPIN])
            stack.enter_context(child)
            stack.callback(child.kill)
        yield


def layer_ms() -> list[float]:
    """Times with torch's own thread count and with one thread. It needs a fresh process."""
    set_default_environment()  # before torch loads
    import torch

    torch.manual_seed(0)
    x, scale = torch.randn(512, 576).bfloat16(), torch.rand(1536) / 1e3
    weight, npu = torch.randint(-128, 128, (1536, 576), dtype=torch.int8), labkit.backend("A2")

    def layers(threads: int) -> None:
        torch.set_num_threads(threads)
        for _ in range(LAYERS):
            codes, token = npu.npu_dynamic_quant(x)
            npu.npu_quant_matmul(codes, weight.T, scale, pertoken_scale=token, output_dtype=x.dtype)

    threads = torch.get_num_threads()
    with busy_cores(threads):
        return interleaved(lambda: layers(threads), lambda: layers(1), rounds=5)


def rows() -> Iterator[Row]:
    default, single = in_child(layer_ms)
    work = f"{LAYERS} W8A8 layers, 512×576×1536, default threads on busy cores"
    beside = f"one thread, {single:.0f} ms"
    yield Row(work, f"{default:.0f} ms", beside, default / single, 1.5, at_least=False)
