"""Whole numbers of blocks."""


def ceil_div(size: int, block: int) -> int:
    """How many blocks it takes to hold `size` values."""
    return (size + block - 1) // block


def round_up(size: int, block: int) -> int:
    """The first multiple of `block` that is not below `size`."""
    return ceil_div(size, block) * block
