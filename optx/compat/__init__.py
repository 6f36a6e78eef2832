"""Other frameworks' optimizers and schedules, with their arguments, defaults and numbers.

Each name is a preset over optx's rules and pieces. None imports its framework. Every optimizer
with weight decay also takes the keyword `mask`, the leaves to decay, as `optx.adamw` does.
"""

from optx.compat import adabound, keras, megengine, paddle, tf1, torch, transformers

__all__ = ["adabound", "keras", "megengine", "paddle", "tf1", "torch", "transformers"]
