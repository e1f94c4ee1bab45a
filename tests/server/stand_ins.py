"""Stand in for what the server imports beside torch_npu, as far as loading a model needs it."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup

# The names of the chips in the build of vllm-ascend.
_BUILDS = {"310P": "_310P", "A2": "A2", "A3": "A3", "950": "A5"}
_libraries = []  # an operator's schema lasts as long as its library


class StandInError(Exception):
    """The server called something that has only a name here."""


def install(chip):
    """Put the stand-ins in place, before vLLM is imported."""
    _vendor_libraries()
    _triton()
    _hccl()
    # The published wheel is built for A2. Builds differ in this line and in compiled kernels.
    _module("vllm_ascend._build_info", __device_type__=_BUILDS[chip])


def join_alone(rank, cards):
    """Become one of `cards` ranks, of which no other exists."""
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    dist.init_process_group("hccl", rank=rank, world_size=cards, store=dist.HashStore())
    new_group = dist.new_group
    dist.new_group = lambda ranks, backend=None, **options: new_group(ranks, **options)
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * group.size()
    MessageQueue.create_from_process_group = _ignore


def _ignore(*args, **kwargs):
    pass


def _module(name, **members):
    module = ModuleType(name)
    vars(module).update(members, __path__=[], __spec__=ModuleSpec(name, None))
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent in sys.modules:
        setattr(sys.modules[parent], child, module)


def _names_only(name):
    """Offer a module from which any function can be imported, and none called."""

    def member(attribute):
        if attribute.startswith("__"):
            raise AttributeError(attribute)

        def refuse(*args, **kwargs):
            raise StandInError(f"{name}.{attribute} needs a stand-in.")

        return refuse

    _module(name, __getattr__=member)


def _vendor_libraries():
    """Replace compiled code that needs CANN or CUDA, or another build of torch."""
    for name in ("acl", "acl.rt", "fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc"):
        _names_only(name)
    _module("vllm_ascend.vllm_ascend_C")
    _module("vllm_ascend.meta_registration")
    _module("torchvision._meta_registrations")
    sys.modules["vllm.cumem_allocator"] = None
    library = torch.library.Library("_C_ascend", "FRAGMENT")
    library.define("device_print(str message) -> ()")
    library.define("device_print_tensor(Tensor tensor) -> ()")
    _libraries.append(library)


def _triton():
    """Give Triton what triton-ascend adds to it. Loading defines kernels, and runs none."""
    import triton

    cores = {"num_aicore": 1, "num_vectorcore": 1}
    target = SimpleNamespace(backend="npu", arch="", warp_size=0)
    driver = SimpleNamespace(
        utils=SimpleNamespace(get_device_properties=lambda device: cores),
        get_current_target=lambda: target,
        get_benchmarker=_ignore,
    )
    triton.runtime.driver.set_active(driver)
    _module("triton.language.extra.cann")
    _names_only("triton.language.extra.cann.extension")


def _hccl():
    """Register torch's fake process group, which moves no data, as HCCL."""

    def create(common, options):
        return FakeProcessGroup._create_internal(common.group_rank, common.group_size)

    dist.Backend.register_backend("hccl", create, extended_api=True, devices=["cpu", "npu"])
    dist.is_hccl_available = lambda: True
    FakeProcessGroup.get_hccl_comm_name = lambda *args, **kwargs: "alone"
