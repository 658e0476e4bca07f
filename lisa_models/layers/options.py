"""Checks on the layers' options. `None` always stands for the default."""

from numbers import Integral, Real


def whole_number(name: str, value: object, default: int, minimum: int) -> int:
    value = default if value is None else value
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}")
    return int(value)


def odd_size(name: str, value: object, default: int, may_be_zero: bool = False) -> int:
    size = whole_number(name, value, default, minimum=0 if may_be_zero else 1)
    if size and size % 2 == 0:
        raise ValueError(f"{name} must be odd, so that the window has a centre, got {size}")
    return size


def number(name: str, value: object, default: float, low: float, high: float) -> float:
    value = default if value is None else value
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, got {value!r}")
    return float(value)


def flag(name: str, value: object, default: bool) -> bool:
    """Text is refused, because timm's `--model-kwargs` passes `false` on as a string, which is true."""
    if value not in (None, True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return default if value is None else bool(value)


def choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    """The first choice is the default."""
    if value is not None and value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")
    return choices[0] if value is None else str(value)


def refuse_given(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name}={value!r} does not apply, because {reason}; leave it out")
