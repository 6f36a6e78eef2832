"""Print the tables of finished races, and plot them.

python -m benchmarks.steps_to_loss.report text.json images.json --plot steps_to_loss.png
"""

import argparse
import json
from pathlib import Path

from benchmarks.harness import header, row
from benchmarks.steps_to_loss.race import mean_loss

BASELINE, UNCHANGED = "adamw", "none"


def target_of(results):
    return mean_loss(results[BASELINE]["finals"][-1])


def each_seed(final):
    return ", ".join(f"{loss:.3f}" for loss in final["losses"])


def print_tables(record):
    print(f"\n{record['task']} {record['sizes']}, timed on {record['machine']}")
    print_race(record["optimizers"], record["seconds_per_step"])
    if record["ingredients"]:
        print_ingredients(record["ingredients"])


def print_race(results, seconds_per_step):
    """Each optimizer's shortest run that reaches the target, or else its longest."""
    header("Optimizer", "Steps", "Seconds", "Loss of each seed", "Rate", "Momentum", "Decay")
    for name, result in results.items():
        reached = [final for final in result["finals"] if mean_loss(final) <= target_of(results)]
        final, over = (reached[0], "") if reached else (result["finals"][-1], "over ")
        steps, (rate, momentum, decay) = final["steps"], result["settings"].values()
        costs = f"{over}{steps}", f"{over}{steps * seconds_per_step[name]:.1f}"
        row(f"`{name}`", *costs, each_seed(final), f"{rate:.2g}", f"{momentum:.2f}", f"{decay:.2g}")


def print_ingredients(trials):
    header("Optimizer", "Change", "Steps", "Loss of each seed", "Difference of the means")
    for name, changes in trials.items():
        for change, final in changes.items():
            gap = mean_loss(final) - mean_loss(changes[UNCHANGED])
            row(f"`{name}`", change, final["steps"], each_seed(final), f"{gap:+.3f}")


def draw(ax, results, cost_of_a_step):
    """A point for each length of run, a band for the range of its seeds, and the target."""
    ax.axhline(target_of(results), color="0.4", linestyle="--", linewidth=1)
    for name, result in results.items():
        finals = result["finals"]
        costs = [final["steps"] * cost_of_a_step[name] for final in finals]
        ax.plot(costs, list(map(mean_loss, finals)), marker="o", markersize=4, label=name)
        low, high = ([end(final["losses"]) for final in finals] for end in (min, max))
        ax.fill_between(costs, low, high, alpha=0.2, linewidth=0)
    ax.set_xlim(left=0)
    ax.spines[["top", "right"]].set_visible(False)


def plot(records, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.8 * len(records)), layout="constrained")
    rows = figure.subplots(len(records), 2, sharey="row", squeeze=False)
    for (by_steps, by_seconds), record in zip(rows, records, strict=True):
        results = record["optimizers"]
        draw(by_steps, results, dict.fromkeys(results, 1))
        draw(by_seconds, results, record["seconds_per_step"])
        by_steps.set(xlabel="steps in the run", ylabel=f"final loss on {record['task']}")
        by_seconds.set(xlabel="seconds")
    entries = rows[0, 0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=len(entries[0]), frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("records", nargs="+", type=Path, help="what the races wrote to --record")
    parser.add_argument("--plot", type=Path, help="the image to write; needs matplotlib")
    args = parser.parse_args()
    records = [json.loads(path.read_text()) for path in args.records]
    for record in records:
        print_tables(record)
    if args.plot:
        plot(records, args.plot)


if __name__ == "__main__":
    main()
