"""Profiling that a file of settings switches on while a program runs. Here it stays off."""


def step() -> None:
    """Do nothing, as on a device where no such file asks for a profile."""
