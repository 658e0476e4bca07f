"""A sign of life on standard error whenever a command has been silent for a while, whatever it is doing."""

import atexit
import os
import re
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

TERMINAL_SECONDS, LOG_SECONDS = 3.0, 40.0
CONTROL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Heartbeat:
    """On a terminal, a line that counts the seconds and gives way to any output. In a log, whole lines."""

    def __init__(self) -> None:
        self._descriptor = sys.stderr.fileno()
        self._on_terminal = os.isatty(self._descriptor)
        self._patience = TERMINAL_SECONDS if self._on_terminal else LOG_SECONDS
        self._started = self._last_output = time.monotonic()
        self._stopped = threading.Event()
        self._mid_line = False
        self._forget_line()

    def start(self) -> None:
        self._watch(sys.stderr)
        if sys.stdout and os.path.sameopenfile(sys.stdout.fileno(), self._descriptor):
            self._watch(sys.stdout)
        if hasattr(os, "register_at_fork"):  # a loader's worker could inherit the lock held
            os.register_at_fork(after_in_child=self._forget_line)
        atexit.register(self.stop)
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        with self._lock:
            self._erase()

    def _forget_line(self) -> None:
        self._lock, self._shown = threading.RLock(), ""

    def _watch(self, stream: Any) -> None:
        write = stream.write

        def watched(text: str) -> int:
            with self._lock:
                if text:  # click probes a stream with empty bytes
                    self._make_way_for(text)
                count = write(text)
                stream.flush()  # what waits in a buffer is no sign of life
            return count

        stream.write = watched

    def _make_way_for(self, text: str) -> None:
        self._erase()
        if visible := CONTROL_CODES.sub("", text):
            self._mid_line = not visible.endswith(("\n", "\r"))
            if visible.strip():
                self._last_output = time.monotonic()

    def _run(self) -> None:
        while not self._stopped.wait(self._patience / 8):
            with self._lock:
                if time.monotonic() - self._last_output >= self._patience and not self._stopped.is_set():
                    self._beat()

    def _beat(self) -> None:
        line = f"Still working, after {timedelta(seconds=int(time.monotonic() - self._started))}"
        if self._mid_line:
            self._mid_line = False
            self._send("\n")
        if self._on_terminal:
            self._shown = line
            self._send(f"\r{line}")
        else:
            self._last_output = time.monotonic()
            self._send(f"{line}\n")

    def _erase(self) -> None:
        if self._shown:
            self._send(f"\r{' ' * len(self._shown)}\r")
            self._shown = ""

    def _send(self, text: str) -> None:
        with suppress(OSError):  # the reader has gone
            os.write(self._descriptor, text.encode())


def start_heartbeat() -> None:
    """Under torchrun, the first process speaks for all."""
    if sys.stderr and os.environ.get("RANK", "0") == "0":
        Heartbeat().start()
