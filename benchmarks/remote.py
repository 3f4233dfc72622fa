"""An object in a process of its own, so that it shares no GIL with what is measured."""

import multiprocessing

SPAWN = multiprocessing.get_context("spawn")


def _serve(pipe, kind, arguments):
    served = kind(*arguments)
    while True:
        name, arguments = pipe.recv()
        pipe.send(getattr(served, name)(*arguments))


class Remote:
    """Makes `kind(*arguments)` in a new process and calls its methods. `call` is `begin`, then `result`."""

    def __init__(self, kind, *arguments):
        self._pipe, theirs = SPAWN.Pipe()
        self._process = SPAWN.Process(target=_serve, args=(theirs, kind, arguments), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, name, *arguments):
        self._pipe.send((name, arguments))

    def result(self, timeout_s=300):
        if not self._pipe.poll(timeout_s):
            raise TimeoutError("a helper process does not answer")
        return self._pipe.recv()

    def call(self, name, *arguments):
        self.begin(name, *arguments)
        return self.result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
