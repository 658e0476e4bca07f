"""The experiments behind `mhla experiment`. Their Python names are not a public interface.

Each module has `SIZES`, its settings for "quick", "default" and "paper", and four functions:
`run` yields the result rows of one seed, `count` says how many, `summarise` condenses and `draw` plots them.
`run` leaves out the rows in `kept`, which an interrupted run made. The others must not depend on that.
"""

from enum import StrEnum


class Name(StrEnum):
    """Each member's name is that of its module."""

    width_depth = "width-depth"
    associative_memory = "associative-memory"
    dfa_transformer = "dfa-transformer"
    excess_risk = "excess-risk"
    learn_machine = "learn-machine"
