"""Runs cases, so that one which fails costs only its own figures."""

import contextlib
import time
import traceback
from concurrent.futures import ThreadPoolExecutor


class CaseRun:
    """One case on a bench of its own. Making it starts whatever the case starts ahead of its measuring."""

    def __init__(self, name, case, bench):
        self.name, self.has_failed = name, False
        self._bench, self._stack = bench, contextlib.ExitStack()
        self._stack.enter_context(bench.scope())
        with self._noting_failure():
            self._measuring = case(bench)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        return self._stack.__exit__(*exception)

    @contextlib.contextmanager
    def _noting_failure(self):
        try:
            # After an exception this ends the case's processes, and its daemons print their logs.
            with contextlib.ExitStack() as on_failure:
                on_failure.push(self._stack)
                yield
                on_failure.pop_all()
        except Exception:
            self.has_failed = True
            print(f"{self.name} failed:")
            traceback.print_exc(limit=-4)

    def wait_until_started(self):
        if not self.has_failed:
            with self._noting_failure():
                self._bench.wait_until_started()

    def measure(self):
        """Yields the case's labels and figures, as far as it gets, and then ends its processes."""
        if not self.has_failed:
            with self._noting_failure(), self._stack:
                yield from self._measuring


@contextlib.contextmanager
def started_together(cases, new_bench):
    """Gives a `CaseRun` for each name and case, once all have started and the host is quiet again."""
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(CaseRun(name, case, new_bench())) for name, case in cases.items()]
        with ThreadPoolExecutor(len(runs)) as pool:
            list(pool.map(CaseRun.wait_until_started, runs))
        if (seconds := time.monotonic() - began) >= 0.5:
            print(f"starting {' '.join(cases)} took {seconds:.0f} s")
        yield runs
