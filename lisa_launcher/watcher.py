"""The heartbeat's process. On a terminal it counts the seconds and gives way to output; a log gets lines.

News of the command comes on standard input. Standard output is the command's standard error.
"""

import os
import queue
import signal
import sys
import threading
import time
from datetime import timedelta

OUTPUT, OUTPUT_SOON, LINE_OPEN, LINE_ENDED = b"o", b"s", b"(", b")"
MAKE_WAY = b"?"  # answered on standard error, once the terminal's line is clear


def watch(patience: float) -> None:
    news: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[news], daemon=True).start()
    started = time.monotonic()
    due, shown, line_is_open = started + patience, "", False
    while True:
        try:
            heard = news.get(timeout=max(0, due - time.monotonic()))
        except queue.Empty:
            line = f"Still working, after {timedelta(seconds=int(time.monotonic() - started))}"
            shown = line if os.isatty(1) else ""
            _show("\n" * line_is_open + (f"\r{line}" if shown else f"{line}\n"))
            due, line_is_open = time.monotonic() + (patience / 6 if shown else patience), False
            continue
        if shown:
            _show(f"\r{' ' * len(shown)}\r")
            shown = ""
        if not heard:
            return
        if OUTPUT in heard:
            due = time.monotonic() + patience
        elif OUTPUT_SOON in heard:  # briefly, since a long call in another thread may yet delay it
            due = max(due, time.monotonic() + patience / 4)
        if LINE_OPEN in heard or LINE_ENDED in heard:
            line_is_open = heard.rfind(LINE_OPEN) > heard.rfind(LINE_ENDED)
        os.write(2, MAKE_WAY * heard.count(MAKE_WAY))


def _listen(news: queue.SimpleQueue[bytes]) -> None:
    """In a thread, as Windows cannot wait on a pipe with a time limit."""
    while heard := os.read(0, 4096):
        news.put(heard)
    news.put(b"")


def _show(text: str) -> None:
    os.write(1, text.encode())


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command
    watch(float(sys.argv[1]))
