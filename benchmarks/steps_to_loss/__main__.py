"""Race optimizers to the final validation loss of a tuned AdamW.

python -m benchmarks.steps_to_loss text /usr/share/doc/python3.11/html/_sources
python -m benchmarks.steps_to_loss images /usr/share/datasets/fashion-mnist --search box

Debian's python3.11-doc and dataset-fashion-mnist install those folders.
"""

import argparse
import functools
from pathlib import Path

from benchmarks.harness import machine
from benchmarks.steps_to_loss import tasks
from benchmarks.steps_to_loss.contenders import CONTENDERS
from benchmarks.steps_to_loss.ingredients import INGREDIENTS
from benchmarks.steps_to_loss.push import stack
from benchmarks.steps_to_loss.race import fresh_runs, ladder, race, trial
from benchmarks.steps_to_loss.record import Record
from benchmarks.steps_to_loss.report import BASELINE, UNCHANGED, print_tables, target_of
from benchmarks.steps_to_loss.training import Trainer, seconds_per_step
from benchmarks.steps_to_loss.tuning import Settings, box_search, coordinate_search

TASKS = {"text": tasks.text, "images": tasks.images}
SEARCHES = {"coordinates": coordinate_search, "box": box_search}


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("task", choices=TASKS)
    add("folder", type=Path)
    add("--size", choices=tasks.SIZES, default="full", help="small suits a CPU")
    add("--steps", type=positive, help="of AdamW's run, in place of the size's")
    add("--batch", type=positive, help="in place of the size's")
    add("--optimizers", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--search", choices=SEARCHES, default="coordinates")
    add("--trials", type=positive, default=12, help="for each optimizer that isn't yet recorded")
    add("--ingredients", action="store_true", help="also try variants of them, one at a time")
    add("--push", action="store_true", help="also stack changes on them, to shorten the run")
    add("--time", action="store_true", help="also time a step of each")
    add("--record", type=Path, help="a JSON file to keep results in and resume from")
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    if args.task == "images" and args.search != "box":
        parser.error("the coordinate search starts from settings for text; pass --search box")
    return args


def main():
    args = arguments()
    given = {"steps": args.steps, "batch": args.batch}
    sizes = tasks.SIZES[args.size][args.task] | {key: n for key, n in given.items() if n}
    record = Record(args.record, args.task, sizes)
    task, results = TASKS[args.task](args.folder, **sizes), record.data["optimizers"]
    names = [name for name in CONTENDERS if name in (BASELINE, *args.optimizers)]
    trainer = functools.cache(functools.partial(Trainer, task))
    record.data.setdefault("machine", machine())

    def run_of(label, optimizer):
        return record.remembering(label, trainer(optimizer).final_loss)

    def settings(name):
        return Settings(**results[name]["settings"])

    for name in names:
        optimizer, length, start = CONTENDERS[name]
        if name not in results:
            search = functools.partial(SEARCHES[args.search], start=start, trials=args.trials)
            target = None if name == BASELINE else target_of(results)
            results[name] = race(run_of(name, optimizer), search, task.steps, length, target)

    for name in filter(INGREDIENTS.get, names if args.ingredients else ()):
        trials = record.data.setdefault("ingredients", {}).setdefault(name, {})
        variants = {UNCHANGED: CONTENDERS[name].optimizer} | INGREDIENTS[name]
        for change, optimizer in variants.items():
            if change not in trials:
                run = run_of(f"{name} with {change}", optimizer)
                trials[change] = trial(run, settings(name), results[name]["tuning_steps"])

    for name in names if args.push else ():
        pushed = record.data.setdefault("pushed", {})
        steps = results[name]["tuning_steps"]
        run, best, tried = stack(run_of, name, CONTENDERS[name].optimizer, settings(name), steps)
        if name == BASELINE:
            finals = [fresh_runs(run, best, steps)]
        else:
            target = min(target_of(results), target_of(pushed))
            finals = ladder(run, best, task.steps, steps, target, lengthen=False)
        pushed[name] = {"settings": best._asdict(), "tried": tried, "finals": finals}
        record.save()

    if args.time:
        runs = [(trainer(CONTENDERS[name].optimizer), settings(name)) for name in results]
        seconds = dict(zip(results, seconds_per_step(runs), strict=True))
        record.data |= {"machine": machine(), "seconds_per_step": seconds}
    record.save()
    print_tables(record.data)


if __name__ == "__main__":
    main()
