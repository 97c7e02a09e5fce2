"""Gives the puts that a store has started their futures."""

import queue
import threading
from concurrent import futures

from . import _native

# The program waits for the thread at its end, so the thread does not outstay its work by much.
_IDLE_SECONDS = 0.05


class StartedPuts:
    """One thread ends the futures, in the order of their calls."""

    def __init__(self) -> None:
        self._running: queue.SimpleQueue[tuple[_native.StartedPut, futures.Future[bool], object]]
        self._running = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._last: futures.Future[bool] | None = None

    def follow(self, put: _native.StartedPut, store: object) -> futures.Future[bool]:
        """`store` is kept open until the put has ended."""
        future: futures.Future[bool] = futures.Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            self._running.put((put, future, store))
            self._last = future
            if not self._thread:
                thread = threading.Thread(target=self._end_all, name="shardwell-puts", daemon=False)
                thread.start()
                self._thread = thread
        return future

    def wait(self) -> None:
        # A future's callback runs on the thread, and a forked child lacks it.
        thread, last = self._thread, self._last
        if last and thread and thread.is_alive() and thread is not threading.current_thread():
            futures.wait([last])

    def _end_all(self) -> None:
        while True:
            try:
                _end(*self._running.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._running.empty():
                        self._thread = None
                        return


def _end(put: _native.StartedPut, future: futures.Future[bool], _store: object) -> None:
    try:
        is_stored = put.wait()
    except Exception as error:
        future.set_exception(error.with_traceback(None))
    else:
        future.set_result(is_stored)
