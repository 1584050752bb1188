"""Shows how far loading has come."""

import logging
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

logger = logging.getLogger(__name__)

_Item = TypeVar("_Item")


def shown(items: Sequence[_Item]) -> Iterable[_Item]:
    """With a bar, if there is a terminal and the log is not meant to be quiet."""
    quiet = not logger.isEnabledFor(logging.INFO)
    bar: Iterable[_Item] = tqdm(items, "Packing weights", leave=False, disable=quiet or None)
    return bar
