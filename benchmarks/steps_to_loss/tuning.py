"""The search over rate, momentum and decay that every optimizer gets."""

from typing import NamedTuple

import numpy as np


class Settings(NamedTuple):
    rate: float
    momentum: float
    decay: float


# The search moves in the logarithms of the rate, of 1 - momentum and of the decay.
CENTRE = np.log([7e-3, 0.15, 0.05])
REACH = np.log([4.0, 3.0, 8.0])
NARROWING = 0.65


def settings_at(point):
    rate, forgetting, decay = np.exp(point).tolist()
    return Settings(rate, max(1 - forgetting, 0.0), decay)


def tune(loss_of, rounds, trials):
    """Every trial as a pair of its loss and its settings, the best first.

    Each round spreads its trials evenly along each side of a box. The next box is smaller and lies
    around the two best trials so far, so the search can leave the box that it began in.
    """
    rng, centre, tried = np.random.default_rng(0), CENTRE, []
    for reach in (REACH * NARROWING**i for i in range(rounds)):
        evenly = (2 * np.arange(trials) + 1) / trials - 1
        points = centre + reach * np.transpose([rng.permutation(evenly) for _ in centre])
        tried += [(loss_of(settings_at(point)), point) for point in points]
        tried.sort(key=lambda trial: trial[0])
        centre = np.mean([point for _, point in tried[:2]], axis=0)
    return [(loss, settings_at(point)) for loss, point in tried]
