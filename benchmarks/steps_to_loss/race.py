"""Tune an optimizer, then find the shortest run with which it reaches the target."""

import statistics

from benchmarks.steps_to_loss.tuning import tune

TUNING_SEED, FRESH_SEEDS = 0, (1, 2, 3)
LENGTHS = (1 / 4, 1 / 3, 2 / 5, 1 / 2, 2 / 3, 5 / 6, 1)
"""As fractions of AdamW's run. Each length is a run of its own, with its own schedule."""


def mean_loss(final):
    return statistics.mean(final["losses"])


def fresh_runs(trainer, settings, steps):
    losses = [trainer.final_loss(settings, steps, seed) for seed in FRESH_SEEDS]
    return {"steps": steps, "losses": losses}


def race(trainer, length, target, rounds, trials):
    """Tune at `length`, then shorten the run while it reaches `target`, or lengthen it till then.

    The baseline, which has no target, runs at every length down to a half.
    """
    ladder = [round(fraction * trainer.task.steps) for fraction in LENGTHS]
    rung = LENGTHS.index(length)
    tried = tune(lambda at: trainer.final_loss(at, ladder[rung], TUNING_SEED), rounds, trials)
    settings = tried[0][1]

    def reached(final):
        return mean_loss(final) <= target if target else 2 * final["steps"] > ladder[-1]

    finals = [fresh_runs(trainer, settings, ladder[rung])]
    for steps in reversed(ladder[:rung]) if reached(finals[0]) else ladder[rung + 1 :]:
        finals.append(fresh_runs(trainer, settings, steps))
        if reached(finals[-1]) != reached(finals[0]):
            break
    return {
        "settings": settings._asdict(),
        "tuning_steps": ladder[rung],
        "tried": tried,
        "finals": sorted(finals, key=lambda final: final["steps"]),
    }


def trial(trainer, settings, steps):
    """Fresh runs at the best of three rates around `settings`."""
    nearby = [settings._replace(rate=factor * settings.rate) for factor in (0.6, 1, 1.6)]
    best = min(nearby, key=lambda at: trainer.final_loss(at, steps, TUNING_SEED))
    return {"rate": best.rate} | fresh_runs(trainer, best, steps)
