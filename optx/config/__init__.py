"""Build an optimizer from a mapping or a file, and describe what was built."""

from optx.config.building import build_optimizer, optimizer_of, rate_of
from optx.config.describing import Explanation, explain
from optx.config.sections import ConfigError, ConfigWarning

__all__ = [
    "ConfigError",
    "ConfigWarning",
    "Explanation",
    "build_optimizer",
    "explain",
    "optimizer_of",
    "rate_of",
]
