"""Do work in another process, so that a compiler's abort or a time limit ends only that work."""

import concurrent.futures
import multiprocessing

import jax


class Aborted(RuntimeError):
    """The process ended in the middle of a call."""


class Child:
    """Calls module-level functions in one process, which is replaced when it dies."""

    def __init__(self):
        self._pool = None

    def __call__(self, function, *args, **kwargs):
        context = multiprocessing.get_context("spawn")
        self._pool = self._pool or concurrent.futures.ProcessPoolExecutor(1, context, _start)
        try:
            return self._pool.submit(function, *args, **kwargs).result()
        except concurrent.futures.BrokenExecutor:
            self.close()
            raise Aborted(f"The process aborted in {function.__name__}{args}.") from None

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def _start():
    # A cache would hide compile times, and can't load a program for a device that isn't there.
    jax.config.update("jax_enable_compilation_cache", False)
