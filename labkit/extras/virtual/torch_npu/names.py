"""The names of torch_npu's operators, which a test holds to the wheel."""

from pathlib import Path

_NAMES = Path(__file__).with_name("operators.txt").read_text(encoding="utf-8").split()

# Both are attributes of torch_npu. The first are also in torch.ops.npu.
NPU_OPERATORS = frozenset(name[5:] for name in _NAMES if name.startswith("npu::"))
ATB_OPERATORS = frozenset(name[5:] for name in _NAMES if name.startswith("atb::"))
