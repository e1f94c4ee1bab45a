"""A call of one of the vendor's operators, on the virtual device."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from labkit.ascend.operator import Stages
from labkit.ascend.ops import make_call
from labkit.ascend.ops.quantize import Quantize
from labkit.errors import LabError, NotModelledError
from labkit.extras.virtual.machine import RefusalError, machine
from labkit.extras.virtual.tensor import DeviceTensor, common_device, on_host


def launch(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    chip = machine.chip
    try:
        asked = make_call(name, args, kwargs)
        call = asked.map_tensors(on_host)
        call.verify(chip)
        if machine.older_quantize and isinstance(call, Quantize):
            call.check_older_release()
    except NotModelledError:
        raise  # not a RuntimeError, or a test that expects the chip to refuse would pass
    except LabError as error:
        raise RefusalError(str(error)) from None
    index = common_device(name, list(asked.tensors().values()))

    def work() -> Any:
        stages: Stages = call.compute(chip)
        outputs = {output: stages[output] for output in call.outputs}
        for tracer in machine.tracers if machine.recording is None else ():
            tracer(call, outputs)
        return call.deliver(outputs)

    inputs = list(call.tensors().values())
    written = [tensor for key, tensor in call.tensors().items() if key in call.written]
    results = machine.launch(name, work, inputs, written)
    return tree_map_only(Tensor, lambda tensor: DeviceTensor(tensor, index), results)
