"""Tell the user what a migration couldn't carry over."""

import warnings
from collections.abc import Sequence

from optx.base import trees


class MigrationWarning(UserWarning):
    """Some of an old state was dropped, or some of a new one starts afresh."""


class Report:
    """What was lost, with the leaves that each loss concerns."""

    def __init__(self) -> None:
        self._losses: dict[str, dict[str, None]] = {}

    def add(self, loss: str, path: str | None = None) -> None:
        self._losses.setdefault(loss, {}).update({} if path is None else {path: None})

    def deliver(self, strict: bool) -> None:
        """Warn of the losses, or refuse them."""
        lines = "".join(
            f"\n- {loss}{': ' * bool(paths)}{listed(list(paths))}"
            for loss, paths in self._losses.items()
        )
        if lines and strict:
            raise ValueError(
                f"strict is True, and the state doesn't carry over whole:{lines}\n"
                "Map any leaves that moved with renamed, or accept this with strict=False."
            )
        if lines:
            warnings.warn(f"The state didn't carry over whole:{lines}", MigrationWarning, 4)


def listed(paths: Sequence[str], most: int = 8) -> str:
    """The first few of `paths`, for a message."""
    rest = f" and {len(paths) - most} more" if len(paths) > most else ""
    return ", ".join(map(trees.show, paths[:most])) + rest
