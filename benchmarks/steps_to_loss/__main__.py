"""Race optimizers to the final validation loss of a tuned AdamW.

python -m benchmarks.steps_to_loss text /usr/share/doc/python3.11/html/_sources
python -m benchmarks.steps_to_loss images /usr/share/datasets/fashion-mnist

Debian's python3.11-doc and dataset-fashion-mnist install those folders.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.harness import machine
from benchmarks.steps_to_loss import tasks
from benchmarks.steps_to_loss.contenders import CONTENDERS
from benchmarks.steps_to_loss.ingredients import INGREDIENTS
from benchmarks.steps_to_loss.race import race, trial
from benchmarks.steps_to_loss.report import BASELINE, UNCHANGED, print_tables, target_of
from benchmarks.steps_to_loss.training import Trainer, seconds_per_step
from benchmarks.steps_to_loss.tuning import Settings

TASKS = {"text": tasks.text, "images": tasks.images}


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=tasks.SIZES, default="full", help="small suits a CPU")
    parser.add_argument("--optimizers", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--ingredients", action="store_true", help="also try changes to them")
    parser.add_argument("--rounds", type=int, default=3, help="of tuning, for each optimizer")
    parser.add_argument("--trials", type=int, default=4, help="in each round")
    parser.add_argument(
        "--record", type=Path, help="a JSON file to keep results in and resume from"
    )
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    if min(args.rounds, args.trials) < 1:
        parser.error("--rounds and --trials must be at least 1")
    return args


def opened_record(args):
    """An empty record, or the one on disk if it is of the same race."""
    budget = {"rounds": args.rounds, "trials": args.trials}
    setup = {"task": args.task, "sizes": tasks.SIZES[args.size][args.task] | budget}
    if not (args.record and args.record.exists()):
        return setup | {"optimizers": {}, "ingredients": {}}
    record = json.loads(args.record.read_text())
    if record | setup != record:
        sys.exit(f"{args.record} is of the race {record['sizes']}; give --record a new file.")
    return record


def main():
    args = arguments()
    task = TASKS[args.task](args.folder, **tasks.SIZES[args.size][args.task])
    record = opened_record(args)
    results = record["optimizers"]
    trainers = {name: Trainer(task, optimizer) for name, (optimizer, _) in CONTENDERS.items()}
    names = [name for name in CONTENDERS if name in (BASELINE, *args.optimizers)]

    def settings(name):
        return Settings(**results[name]["settings"])

    def keep(finished):
        print(f"Finished {finished}.", file=sys.stderr)
        if args.record:
            args.record.write_text(json.dumps(record) + "\n")

    for name in names:
        if name not in results:
            target = None if name == BASELINE else target_of(results)
            length = CONTENDERS[name][1]
            results[name] = race(trainers[name], length, target, args.rounds, args.trials)
            keep(name)

    for name in filter(INGREDIENTS.get, names if args.ingredients else ()):
        trials = record["ingredients"].setdefault(name, {})
        for change, optimizer in ({UNCHANGED: CONTENDERS[name][0]} | INGREDIENTS[name]).items():
            if change not in trials:
                steps = results[name]["tuning_steps"]
                trials[change] = trial(Trainer(task, optimizer), settings(name), steps)
                keep(f"{name} with the change: {change}")

    seconds = seconds_per_step([(trainers[name], settings(name)) for name in results])
    record |= {"machine": machine(), "seconds_per_step": dict(zip(results, seconds, strict=True))}
    keep("timing")
    print_tables(record)


if __name__ == "__main__":
    main()
