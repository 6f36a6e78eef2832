"""A real two-process run, in a network namespace that has only the loopback interface."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed.py"
ISOLATED = [
    "unshare",
    "--net",
    "--uts",
    *([] if os.name != "posix" or os.geteuid() == 0 else ["-r"]),
]
# Name the host localhost, since the CPU collectives connect to it by name, and bring loopback up.
PREPARE = """
import fcntl, socket, struct
socket.sethostname("localhost")
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
"""


def can_isolate():
    return shutil.which("unshare") and subprocess.run([*ISOLATED, "true"]).returncode == 0


def isolated(*commands):
    """Run `commands` side by side in a namespace of their own."""
    script = shlex.join([sys.executable, "-c", PREPARE]) + " || exit 1\n"
    for i, options in enumerate(commands):
        command = ["timeout", "200", sys.executable, EXAMPLE, *options]
        script += f"{shlex.join(map(str, command))} & job{i}=$!\n"
    script += " && ".join(f"wait $job{i}" for i in range(len(commands)))
    env = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run([*ISOLATED, "sh", "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.thorough
@pytest.mark.skipif(not can_isolate(), reason="needs Linux network namespaces")
def test_two_processes_train_as_one_does_and_one_resumes_their_checkpoint(tmp_path):
    saving = ["--checkpoints", tmp_path / "run"]
    pair = ["--coordinator", "localhost:9876", "--processes", 2, "--steps", 20, *saving]
    log = isolated(*([*pair, "--process-id", i, "--output", tmp_path / "two"] for i in range(2)))
    assert "on 4 devices" in log
    log = isolated(
        ["--steps", 20, "--output", tmp_path / "one"],
        ["--steps", 25, "--output", tmp_path / "longer"],
        ["--steps", 25, "--output", tmp_path / "resumed", *saving],
    )
    assert log.count("step 20:") == 2
    for got, expected in [("two", "one"), ("resumed", "longer")]:
        np.testing.assert_allclose(
            *(np.load(tmp_path / f"{x}.npy") for x in (got, expected)), atol=1e-5
        )
