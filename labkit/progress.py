"""Progress as plain text. A widget would be left broken in a saved notebook."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from tqdm import tqdm


def progress_stream() -> TextIO:
    """Return where progress is shown."""
    # Jupyter paints stderr as an error, and a command's stdout may be JSON.
    return sys.stdout if "ipykernel" in sys.modules else sys.stderr


def progress_bar(items: Iterable[Any] | None, task: str, **options: Any) -> Any:
    # The hub leaves its bars open. Under those, tqdm needs a "cursor up" that Jupyter ignores.
    return tqdm(items, task, leave=False, file=progress_stream(), delay=0.5, position=0, **options)


@contextmanager
def reporting_shares(task: str) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with the share of the work that is done."""
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with progress_bar(None, task, total=1.0, bar_format=layout, miniters=0) as bar:
        yield lambda share: bar.update(share - bar.n)
