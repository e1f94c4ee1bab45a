"""What operators share: the chip table, contract checks, and the chip's three units."""
