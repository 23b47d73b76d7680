"""Progress bars, on stderr."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(shown: bool, description: str, **options: Any) -> tqdm:
    """A terminal gets a live bar, and a log an update now and then."""
    interval = 0.5 if shown and sys.stderr.isatty() else 10
    return tqdm(desc=description, mininterval=interval, maxinterval=60, disable=not shown, **options)
