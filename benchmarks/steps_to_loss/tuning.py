"""The settings of a run, and two searches for the best. A race gives every optimizer the same one.

A search returns every trial as a pair of its loss and its settings, the best first.
"""

import itertools
from typing import NamedTuple

import numpy as np


class Settings(NamedTuple):
    rate: float
    momentum: float
    decay: float
    b2: float = 0.95
    embedding: float = 1.0
    """With `head` and `vectors`, the factor on the rate of those leaves."""
    head: float = 1.0
    vectors: float = 1.0
    cool_down: float = 0.6
    """The part of the run in which the rate falls, to `floor` times its peak."""
    floor: float = 0.0
    average: float = 0.0
    """The part of the run that the weights' moving average spans."""


# The box lies in the logarithms of the rate, of 1 - momentum and of the decay.
CENTRE = np.log([7e-3, 0.15, 0.05])
REACH = np.log([4.0, 3.0, 8.0])
NARROWING, ROUND = 0.65, 4

STRIDES = {"rate": 1.5, "embedding": 3.0, "head": 2.5, "momentum": 1.8, "decay": 3.0, "b2": 4.0}
NEAR_ONE = ("momentum", "b2")


def box_search(loss_of, start, trials):
    """Search the rate, the momentum and the decay from afar, with the b2 of `start`.

    Each round spreads its trials evenly along each side of a box. The next box is smaller and lies
    around the two best trials so far, so the search can leave the box that it began in.
    """

    def settings_at(point):
        rate, forgetting, decay = np.exp(point).tolist()
        return Settings(rate, max(1 - forgetting, 0.0), decay, start.b2)

    rng, centre, tried = np.random.default_rng(0), CENTRE, []
    evenly = (2 * np.arange(ROUND) + 1) / ROUND - 1
    while len(tried) < trials:
        reach = REACH * NARROWING ** (len(tried) // ROUND)
        points = centre + reach * np.transpose([rng.permutation(evenly) for _ in centre])
        tried += [(loss_of(settings_at(point)), point) for point in points[: trials - len(tried)]]
        tried.sort(key=lambda trial: trial[0])
        centre = np.mean([point for _, point in tried[:2]], axis=0)
    return [(loss, settings_at(point)) for loss, point in tried]


def moved(settings, name, factor):
    """`settings` with one of them times `factor`, or as many times nearer to 1."""
    old = getattr(settings, name)
    new = max(1 - (1 - old) / factor, 0.0) if name in NEAR_ONE else old * factor
    return settings._replace(**{name: float(f"{new:.4g}")})


def coordinate_search(loss_of, start, trials):
    """Move one setting at a time, up or else down, for as long as the loss falls.

    Each pass over the settings takes strides that are half as long, on a logarithmic scale.
    """
    tried = [(loss_of(start), start)]

    def improves(name, factor):
        if len(tried) == trials:
            return False
        least, best = tried[0]
        settings = moved(best, name, factor)
        tried.append((loss_of(settings), settings))
        tried.sort(key=lambda trial: trial[0])
        return tried[0][0] < least

    for done in itertools.count():
        for name, stride in STRIDES.items():
            before = tried[0]
            for direction in (1, -1):
                while improves(name, stride ** (direction / 2**done)):
                    pass
                if tried[0] != before:
                    break
        if len(tried) == trials:
            return tried
