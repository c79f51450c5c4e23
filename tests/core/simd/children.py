"""Runs a function in a forked process, which has torch and the test's patches at no cost."""

import multiprocessing
import os
import time

PATIENCE = 120  # seconds; only a hang takes this long
_FORK = multiprocessing.get_context("fork")


class Child:
    def __init__(self, work):
        self._results, sender = _FORK.Pipe(duplex=False)

        def run():
            os.setsid()  # so that a signal can reach it together with its own children
            try:
                sender.send(work())
            except BaseException as error:
                sender.send(error)

        self.process = _FORK.Process(target=run, daemon=True)
        self.process.start()
        sender.close()

    def result(self):
        """Return what the function returned or raised, or EOFError if the process died."""
        try:
            assert self._results.poll(PATIENCE), "the child hangs"
            return self._results.recv()
        except EOFError as error:
            return error
        finally:
            self.process.kill()
            self.process.join()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
