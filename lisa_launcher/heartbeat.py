"""A sign of life on standard error whenever a command has been silent for a while, whatever it is doing.

It comes from a process of its own, `watcher.py`: SciPy's LAPACK calls, for one, stop every Python thread.
"""

import atexit
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from lisa_launcher import watcher

TERMINAL_SECONDS, LOG_SECONDS = 3.0, 40.0
CONTROL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Heartbeat:
    """Tells the watcher of whatever the command writes."""

    def __init__(self) -> None:
        self._patience = TERMINAL_SECONDS if sys.stderr.isatty() else LOG_SECONDS
        self._last_output = time.monotonic()
        self._lock = threading.RLock()
        self._watcher: Any = subprocess.Popen(
            [sys.executable, "-I", "-S", watcher.__file__, str(self._patience)],
            stdin=subprocess.PIPE,
            stdout=sys.stderr,
            stderr=subprocess.PIPE,
            bufsize=0,
        )

    def start(self) -> None:
        self._watch(sys.stderr)
        if sys.stdout and os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
            self._watch(sys.stdout)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._let_go)
        atexit.register(self.stop)

    def stop(self) -> None:
        self._let_go()
        self._watcher.wait()
        self._watcher.stderr.close()

    def _let_go(self) -> None:
        """The watcher ends when no process holds its input open, so a killed command takes it along."""
        self._watcher.stdin.close()

    def _watch(self, stream: Any) -> None:
        write = stream.write

        def watched(text: str) -> int:
            if not text or self._watcher.stdin.closed:  # click probes a stream with empty bytes
                return write(text)
            visible = CONTROL_CODES.sub("", text)
            with self._lock:
                if time.monotonic() - self._last_output > self._patience / 2:  # it may be drawing
                    self._tell(watcher.OUTPUT_SOON * bool(visible.strip()) + watcher.MAKE_WAY)
                count = write(text)
                stream.flush()  # what waits in a buffer is no sign of life
                self._report(visible)
            return count

        stream.write = watched

    def _report(self, visible: str) -> None:
        if visible.strip():
            self._last_output = time.monotonic()
        if visible:
            line = watcher.LINE_ENDED if visible.endswith(("\n", "\r")) else watcher.LINE_OPEN
            self._tell(watcher.OUTPUT * bool(visible.strip()) + line)

    def _tell(self, news: bytes) -> None:
        with suppress(OSError, ValueError):  # the watcher has gone
            self._watcher.stdin.write(news)
            if watcher.MAKE_WAY in news:
                self._watcher.stderr.read(1)


def start_heartbeat() -> None:
    """Under torchrun, the first process speaks for all."""
    if sys.stderr and os.environ.get("RANK", "0") == "0":
        with suppress(OSError):  # no command should fail for the lack of it
            Heartbeat().start()
