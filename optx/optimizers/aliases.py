"""Arguments that have both Optax's name and the one that all of optx's optimizers share."""

from typing import Any


def either(**names: Any) -> Any:
    """The one of two arguments that isn't None, or None."""
    given = [value for value in names.values() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(names)} are the same argument; pass only one.")
    return given[0] if given else None
