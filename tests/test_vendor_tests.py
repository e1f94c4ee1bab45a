"""The runner of the vendor's examples, on a made-up checkout."""

import subprocess
import sys

import pytest

from tests.support.needs import ROOT

PAGE = """
# torch_npu.npu_quantize

| <term>Ascend 950PR</term> | √ |
| <term>Atlas A2</term> | x |

```python
torch_npu.npu_quantize(not an example)
```

## 调用示例

  ```python
  >>> import torch
  >>> name = torch.npu.get_device_name()
  output
  ```

```python
>>> assert name == torch.npu.get_device_name() == "Ascend950PR"
```

```python
torch.ones(2).npu() + torch.ones(2)
```

```python
import os, torch
os._exit(0)
```

```python
import torch.distributed
```
"""


@pytest.mark.long
def test_each_example_runs_on_its_pages_chip_and_a_failure_gets_its_reason(tmp_path):
    pages = tmp_path / "docs/zh/custom_APIs"
    pages.mkdir(parents=True)
    (tmp_path / "op_plugin").mkdir()
    (pages / "torch_npu-npu_quantize.md").write_text(PAGE, encoding="utf-8")
    command = [sys.executable, ROOT / "scripts/vendor_tests.py", tmp_path, "--examples"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for words in ("1: runs", "2: runs", "same device", "process ended", "5: not run", "2 of 5 run"):
        assert words in said
