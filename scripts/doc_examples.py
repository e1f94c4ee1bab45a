"""Find the Python examples in op-plugin's API documentation, and the chips that each is for."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

_BLOCK = re.compile(r"^[ \t]*```(\S*)[ \t]*\n(.*?)^[ \t]*```", re.M | re.S)
_HEADING = re.compile(r"^#+ *(?:调用示例|使用示例|示例)", re.M)
_PRODUCTS = {"A2": "A2", "A3": "A3", "950": "950", "310P": "Atlas 推理系列"}
_OUTPUT = re.compile(r"^(?:# *执行上述代码|[(\[]*tensor\()", re.M)


@dataclass(frozen=True)
class Example:
    subject: str  # the last part of the page's title, such as npu_quantize
    number: int  # its place on the page, from 1
    code: str
    chips: tuple[str, ...]  # those that the page supports


def examples(checkout: Path) -> list[Example]:
    """Return every block of Python under a page's heading for examples."""
    found = []
    for page in sorted((checkout / "docs/zh/custom_APIs").rglob("*.md")):
        text = page.read_text(encoding="utf-8")
        supported = "".join(line for line in text.splitlines() if "√" in line)
        chips = tuple(chip for chip, words in _PRODUCTS.items() if words in supported)
        blocks = _BLOCK.findall("".join(_HEADING.split(text, maxsplit=1)[1:]))
        programs: list[str] = []
        for block in (text for kind, text in blocks if kind.lower() == "python"):
            goes_on = programs and ">>>" in block and "import " not in block  # the same session
            if "torch" in block:
                programs.append(f"{programs[-1]}\n{program(block)}" if goes_on else program(block))
        title = text.lstrip().partition("\n")[0].replace("\\", "").partition("<")[0]
        subject = title.rpartition(".")[2].strip("# ")
        found += [Example(subject, n, code, chips) for n, code in enumerate(programs, 1)]
    return found


def program(block: str) -> str:
    """Return a block's code, without the prompts or the output that is pasted into it."""
    code = textwrap.dedent(block)
    if ">>>" in code:
        return "\n".join(re.findall(r"^ *(?:>>> ?|\.\.\. )(.*)", code, re.M))
    return _OUTPUT.split(code)[0]
