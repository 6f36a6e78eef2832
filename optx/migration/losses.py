"""Refuse, in one error, all that a migration would lose without being asked to."""

from collections.abc import Collection, Sequence

from optx.base import trees

_MOST = 8


class Losses:
    """What would be lost, with the leaves that each loss concerns."""

    def __init__(self) -> None:
        self._losses: list[tuple[str, str | None, str]] = []

    def add(self, loss: str, path: str | None = None, *, afresh: str | None = None) -> None:
        """Note a loss that the user accepts by naming `afresh`, or else the leaf's `path`."""
        self._losses.append((loss, path, afresh or path or ""))

    def refuse(self, accepted: Collection[str]) -> None:
        """Raise if there are any besides the `accepted` ones."""
        paths: dict[str, dict[str, None]] = {}
        for loss, path, name in self._losses:
            if name not in accepted:
                paths.setdefault(loss, {}).update({} if path is None else {path: None})
        if not paths:
            return
        lines = "".join(
            f"\n- {loss}{': ' * bool(x)}{listed(list(x))}." for loss, x in paths.items()
        )
        names = list(
            dict.fromkeys(name or "*" for *_, name in self._losses if name not in accepted)
        )
        patterns = f", or patterns for all {len(names)}" if len(names) > _MOST else ""
        raise ValueError(
            f"Some of the old state would be lost:{lines}\n"
            f"To go on without it, pass afresh={names[:_MOST]!r}{patterns}."
        )


def listed(paths: Sequence[str]) -> str:
    """The first few of `paths`, for a message."""
    rest = f" and {len(paths) - _MOST} more" if len(paths) > _MOST else ""
    return ", ".join(map(trees.show, paths[:_MOST])) + rest
