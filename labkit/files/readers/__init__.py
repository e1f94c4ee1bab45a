"""A reader for each file format."""

from collections.abc import Callable

from torch import Tensor

# A way to read each tensor, by name. A file's only, unnamed tensor is under "".
Shelf = dict[str, Callable[[], Tensor]]
