"""Random numbers come from the CPU's generator, so they differ from a device's."""

from collections.abc import Iterable

import torch
from torch import Tensor

from labkit.extras.virtual.torch_npu.npu.devices import Device, device_count


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed
initial_seed = torch.initial_seed


def get_rng_state(device: Device = None) -> Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: Tensor, device: Device = None) -> None:
    torch.set_rng_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
