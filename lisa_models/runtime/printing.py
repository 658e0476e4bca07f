"""Names stay text: none can start a line of its own, or send a terminal a command."""

import re

# Control codes, line separators, the marks that reorder a line, and the bytes of a name that is not Unicode.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
CONTINUATION = "\n  "


def printable(text: object) -> str:
    """On one line, with Python's escapes for whatever would not be shown as itself."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def printable_message(message: object) -> str:
    """A message may go on in indented lines. Any other line break comes from a name."""
    return CONTINUATION.join(map(printable, str(message).split(CONTINUATION)))


def print_lines(*lines: object) -> None:
    """A command's results, on standard output."""
    print(*map(printable, lines), sep="\n", flush=True)
