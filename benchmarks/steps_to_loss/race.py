"""Tune an optimizer, then find the shortest run with which it reaches the target.

Throughout, `run(settings, steps, seed)` trains a model and gives its final validation loss.
"""

import statistics

TUNING_SEED, FRESH_SEEDS = 0, (1, 2, 3)
LENGTHS = (1 / 4, 1 / 3, 2 / 5, 1 / 2, 2 / 3, 5 / 6, 1)
"""As fractions of AdamW's run. Each length is a run of its own, with its own schedule."""


def mean_loss(final):
    return statistics.mean(final["losses"])


def fresh_runs(run, settings, steps):
    return {"steps": steps, "losses": [run(settings, steps, seed) for seed in FRESH_SEEDS]}


def ladder(run, settings, longest, steps, target, lengthen=True):
    """From `steps`, shorten the run while it reaches `target`, or lengthen it until it does.

    The baseline, which has no target, runs at every length down to a half.
    """
    rungs = [round(fraction * longest) for fraction in LENGTHS]
    shorter = [rung for rung in reversed(rungs) if rung < steps]
    longer = [rung for rung in rungs if rung > steps and lengthen]

    def reached(final):
        return mean_loss(final) <= target if target else 2 * final["steps"] > longest

    finals = [fresh_runs(run, settings, steps)]
    for rung in shorter if reached(finals[0]) else longer:
        finals.append(fresh_runs(run, settings, rung))
        if reached(finals[-1]) != reached(finals[0]):
            break
    return sorted(finals, key=lambda final: final["steps"])


def race(run, search, longest, length, target):
    """Tune at `length` with `search(loss_of)`, and take the best settings to fresh seeds."""
    steps = round(length * longest)
    tried = search(lambda at: run(at, steps, TUNING_SEED))
    settings = tried[0][1]
    return {
        "settings": settings._asdict(),
        "tuning_steps": steps,
        "tried": tried,
        "finals": ladder(run, settings, longest, steps, target),
    }


def trial(run, settings, steps):
    """Fresh runs at the best of three rates around `settings`."""
    nearby = [settings._replace(rate=factor * settings.rate) for factor in (0.6, 1, 1.6)]
    best = min(nearby, key=lambda at: run(at, steps, TUNING_SEED))
    return {"rate": best.rate} | fresh_runs(run, best, steps)
