"""Files, storages, pinned memory and generators."""

import copy
import io
import pickle

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")


def reloaded(value, where=None, zipped=True):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    return torch.load(file, map_location=where)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("start", "where", "end"),
    [
        ("cpu", {"cpu": "npu:0"}, "npu:0"),
        ("cpu", torch.device("npu"), "npu:0"),
        ("cpu", lambda storage, _: storage.npu(1), "npu:1"),
        ("npu:0", {"npu:0": "npu:1"}, "npu:1"),
        ("npu:0", {"npu:0": "cpu"}, "cpu"),
        ("npu:0", {"cpu": "npu:1"}, "npu:0"),
        ("npu:0", lambda storage, _: storage, "cpu"),
        ("npu:1", None, "npu:1"),
    ],
)
def test_load_follows_any_map_location_and_keeps_shared_memory(start, where, end, zipped):
    x = torch.arange(4.0, device=start)
    whole, tail, weight = reloaded([x, x[2:], torch.nn.Parameter(x * 2)], where, zipped)
    tail.neg_()
    assert {str(tensor.device) for tensor in (whole, tail, weight)} == {end}
    assert (whole.tolist(), weight.tolist()) == ([0, 1, -2, -3], [0, 2, 4, 6])
    assert isinstance(weight, torch.nn.Parameter) and weight.requires_grad


def test_float8_and_pickles_come_back_on_the_device():
    x = torch.tensor([1.5, -2]).to(torch.float8_e4m3fn).npu()
    for back in (reloaded(x), pickle.loads(pickle.dumps(x.float())).to(x.dtype)):
        assert (back.is_npu, back.dtype, back.float().tolist()) == (True, x.dtype, [1.5, -2])


def test_a_storage_moves_as_a_copy():
    x = torch.tensor([1, 2], dtype=torch.uint8)
    storage = x.untyped_storage().npu()
    x.zero_()
    assert (str(storage.device), storage.is_npu, storage.clone().is_npu) == ("npu:0", True, True)
    assert (storage.cpu().device.type, storage.cpu().tolist()) == ("cpu", [1, 2])
    assert x.npu().set_(storage).tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="no npu:2"):
        storage.npu(2)


def test_pinned_memory_is_the_hosts():
    x = torch.ones(2)
    pinned = [x.pin_memory(), torch.ones(2, pin_memory=True), x.new_ones(2, pin_memory=True)]
    pinned += torch.utils.data.DataLoader([1.0, 1.0], batch_size=2, pin_memory=True)
    for tensor in pinned:
        assert tensor[1:].is_pinned() and tensor.npu(non_blocking=True).tolist() == [1, 1]
    assert not (x.is_pinned() or pinned[0].clone().is_pinned() or pinned[0].npu().is_pinned())
    with pytest.raises(RuntimeError, match="Only CPU tensors"):
        x.npu().pin_memory()
    with torch.device("npu"):
        assert torch.ones(1).is_npu and torch.tensor([1]).is_npu


def test_a_generator_repeats_its_own_numbers():
    generator = torch.Generator("npu").manual_seed(3)
    twin = copy.deepcopy(generator)
    expected = torch.randn(4, generator=torch.Generator().manual_seed(3)).tolist()
    for each in (generator, twin):
        assert each.device == torch.device("npu:0")
        assert torch.randn(4, device="npu", generator=each).tolist() == expected
    assert isinstance(torch.default_generator, torch.Generator)
