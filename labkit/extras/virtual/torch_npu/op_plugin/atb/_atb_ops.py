"""Loading ATB's library."""


def _register_atb_extensions() -> None:
    """Do nothing: ATB's modelled operators need no library."""
