"""A forked child must neither keep its parent's locks alive nor release them."""

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

_owners: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


def on_fork[T](owner: T, disown: Callable[[T], None]) -> None:
    """Call ``disown(owner)`` in each child that is forked while the owner lives."""
    _owners[owner] = disown


def blank(fd: int) -> None:
    """Point a descriptor at nothing, leaving its number to the object that will close it."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, fd, inheritable=False)
    os.close(null)


def _disown_all() -> None:
    while _owners:
        owner, disown = _owners.popitem()
        disown(owner)


os.register_at_fork(after_in_child=_disown_all)
