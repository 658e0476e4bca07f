"""A user's choices, and the check that work goes on with those that it began with. It loads no torch."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from lisa_models.errors import InputError


class Precision(StrEnum):
    auto = "auto"
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def changed_settings(then: Mapping[str, Any], now: Mapping[str, Any], as_flags: bool = False) -> str:
    """Those of `now` that differ, worded to follow "began with". Empty if there are none."""
    return "; ".join(
        f"{flag(name) if as_flags else name} {_shown(then.get(name))}, not {_shown(value)}"
        for name, value in now.items()
        if then.get(name) != value
    )


def refuse_changes(
    work: object, then: Mapping[str, Any], now: Mapping[str, Any], as_flags: bool = False
) -> None:
    if changes := changed_settings(then, now, as_flags):
        raise InputError(
            f"{work} began with {changes}. Keep to what it began with, or choose another --output."
        )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _shown(value: object) -> str:
    """As the command line takes it, where a tuple is a height and width."""
    if isinstance(value, tuple | list):
        return ("x" if isinstance(value, tuple) else ",").join(map(_shown, value)) or "unset"
    return "unset" if value is None else str(value)
