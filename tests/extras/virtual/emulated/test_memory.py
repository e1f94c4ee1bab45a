"""Memory statistics, and what a device says of itself."""

import gc

import pytest
import torch
import torch_npu

import labkit


@pytest.fixture
def before():
    gc.disable()  # or earlier tests' garbage may be freed in between
    torch.npu.reset_peak_memory_stats()
    yield torch.npu.memory_allocated()
    gc.enable()


@pytest.mark.parametrize(("chip", "size"), [("A2", 4608), ("950", 4096)])
def test_a_storage_counts_once_until_its_last_view_is_freed(before, chip, size):
    labkit.emulate(chip)
    view = torch.ones(1024, device="npu")[:2].add_(1)
    assert torch.npu.memory_allocated() - before == size
    assert torch.accelerator.memory_allocated() - before == size
    del view
    assert torch.npu.memory_allocated() == before


def test_the_peak_holds_a_temporary_until_it_is_reset(before):
    x = torch.ones(1000).npu()
    (x + x).cpu()
    assert torch.npu.memory_stats()["allocated_bytes.all.peak"] - before == 8192
    torch.accelerator.reset_peak_memory_stats()
    assert torch.npu.max_memory_allocated() - before == 4096


def test_each_device_counts_its_own_operators_outputs(before):
    other = torch.npu.memory_allocated(1)
    outputs = torch_npu.npu_dynamic_quant(torch.ones(2, 1000).half().to("npu:1"))
    assert torch.npu.memory_allocated(outputs[0].device) - other == 2048 + 512
    free, total = torch.npu.mem_get_info()
    assert (total - free, total) == (before, torch.npu.get_device_properties(0).total_memory)
    with pytest.raises(RuntimeError, match="no npu:2"):
        torch.npu.memory_allocated(2)
    with pytest.raises(ValueError, match="cpu"):
        torch.npu.mem_get_info("cpu")


@pytest.mark.parametrize(
    ("chip", "figures"),  # memory_size, ai_core_cnt, vector_core_cnt and l2_size in CANN's files
    [
        ("310P", (24000000000, 8, 7, 16777216)),
        ("A2", (34359738368, 20, 40, 100663296)),
        ("A3", (68719476736, 24, 48, 201326592)),
        ("950", (137438953472, 32, 64, 134217728)),
    ],
)
def test_a_card_has_the_figures_of_its_platform_file(chip, figures):
    labkit.emulate(chip)
    card = torch.npu.get_device_properties()
    cores = card.cube_core_num, card.vector_core_num
    assert (card.total_memory, *cores, card.L2_cache_size) == figures


def test_the_accelerator_shares_the_current_device_and_stream():
    with torch.accelerator.device_index(1), torch.Stream() as stream:
        assert torch.ones(1, device="npu").device == stream.device == torch.device("npu:1")
        assert torch.npu.current_stream() is torch.accelerator.current_stream() is stream
        stream.record_event(torch.Event()).synchronize()
    assert torch.accelerator.current_device_index() == 0
