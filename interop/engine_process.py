"""An engine in a process group of its own, which runs the functions that a test sends it."""

import contextlib
import os
import signal
import sys
import traceback

import cloudpickle


def _serve(pipe, start, environment):
    os.setsid()
    os.environ.update(environment)
    if "PYTHONPATH" in environment:
        sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    try:
        engine = cloudpickle.loads(start)()
    except Exception:
        return pipe.send((False, traceback.format_exc()))
    pipe.send((True, None))
    while True:
        try:
            pipe.send((True, cloudpickle.loads(pipe.recv())(engine)))
        except EOFError:
            return
        except Exception:
            pipe.send((False, traceback.format_exc()))


class EngineProcess:
    def __init__(self, processes, start, environment):
        """`start` makes the engine, in a process of the multiprocessing context `processes`."""
        self._pipe, theirs = processes.Pipe()
        self._process = processes.Process(target=_serve, args=(theirs, cloudpickle.dumps(start), environment))
        self._process.start()
        self._is_starting = True
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def freeze(self):
        os.killpg(self._process.pid, signal.SIGSTOP)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()

    def call(self, function):
        """Calls a function with the engine, in its process."""
        if self._is_starting:
            self._is_starting = False
            self._receive()
        self._pipe.send(cloudpickle.dumps(function))
        return self._receive()

    def _receive(self):
        succeeded, result = self._pipe.recv()
        if not succeeded:
            raise RuntimeError(result)
        return result
