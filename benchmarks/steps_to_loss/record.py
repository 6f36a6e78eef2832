"""The file of a race's results. It holds every run, so a race can stop at any time and go on."""

import json
import sys


class Record:
    """`data` is what `path` holds. Without a path, nothing is stored."""

    def __init__(self, path, task, sizes):
        self.path, self.data = path, {"task": task, "sizes": sizes, "optimizers": {}}
        if path and path.exists():
            self.data = json.loads(path.read_text("utf-8"))
            stored = self.data["task"], self.data["sizes"]
            if stored[0] != task or stored[1] | sizes != stored[1]:
                sys.exit(f"{path} is of the race {stored}; give --record a new file.")

    def save(self):
        if self.path:
            unfinished = self.path.with_name(self.path.name + ".part")
            unfinished.write_text(json.dumps(self.data) + "\n", "utf-8")
            unfinished.replace(self.path)

    def remembering(self, name, run):
        """`run`, which now trains only for the losses that aren't stored under `name`."""

        def remembered(settings, steps, seed):
            losses = self.data.setdefault("runs", {}).setdefault(name, {})
            key = f"{steps} steps, seed {seed}, {list(settings)}"
            if key not in losses:
                losses[key] = run(settings, steps, seed)
                print(f"{name}, {key}: {losses[key]:.4f}", file=sys.stderr)
                self.save()
            return losses[key]

        return remembered
