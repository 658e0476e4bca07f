"""Turing machines as tables of rules, and the busy-beaver community's text format for them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from string import ascii_uppercase
from typing import NamedTuple

from ..errors import InputError

_RULE = re.compile(r"---|([0-9]{1,4})([LR])([A-Z])")


class Rule(NamedTuple):
    write: int
    move: int  # -1 is left and 1 is right
    next_state: int


@dataclass(frozen=True)
class TuringMachine:
    """Starts in state 0, has symbol 0 as its blank, and halts where `rules[state, symbol]` is missing."""

    states: int
    symbols: int
    rules: Mapping[tuple[int, int], Rule]

    def __post_init__(self) -> None:
        for (state, symbol), (write, move, next_state) in self.rules.items():
            known_states = state in range(self.states) and next_state in range(self.states)
            known_symbols = symbol in range(self.symbols) and write in range(self.symbols)
            if not (known_states and known_symbols and move in (-1, 1)):
                raise InputError(
                    f"rules[{state}, {symbol}] is {(write, move, next_state)}, but states must be below "
                    f"{self.states}, symbols below {self.symbols}, and a move -1 or 1"
                )

    @classmethod
    def parse(cls, text: str) -> "TuringMachine":
        """Read the standard format, such as `1RB1LB_1LA1RZ`.

        Underscores separate the states A, B, …. Each has a rule for every symbol: what to write, L or R, and
        the next state; or `---` for none. Z or H, where it is not a state of the table, is the halting state.
        """
        rows = text.upper().strip().split("_")
        if len(rows) > len(ascii_uppercase):
            raise InputError(f"the machine has {len(rows)} states, but the text format has letters for 26")
        table, start = [], len(text) - len(text.lstrip())
        for name, row in zip(ascii_uppercase, rows, strict=False):
            table.append(_split_rules(row, name, start))
            start += len(row) + 1
        names, symbols = ascii_uppercase[: len(rows)], len(table[0])

        rules = {}
        for state, matches in enumerate(table):
            if len(matches) != symbols:
                raise InputError(
                    f"state A has {symbols} rules, but state {names[state]} has {len(matches)}; "
                    "give every state one rule a symbol, with --- for a missing one"
                )
            for symbol, match in enumerate(matches):
                write, move, target = match.groups()
                if write is None:
                    continue
                where = f"state {names[state]}, symbol {symbol}: {match[0]}"
                if int(write) >= symbols:
                    raise InputError(f"{where} writes {write}, but the symbols are 0 to {symbols - 1}")
                if target not in names + "ZH":
                    raise InputError(f"{where} goes to state {target}, which does not exist; Z halts")
                next_state = names.index(target) if target in names else len(names)
                rules[state, symbol] = Rule(int(write), -1 if move == "L" else 1, next_state)
        has_halting_state = any(rule.next_state == len(names) for rule in rules.values())
        return cls(len(names) + has_halting_state, symbols, rules)


def _split_rules(row: str, name: str, start: int) -> list[re.Match]:
    matches: list[re.Match] = []
    position = 0
    while position < len(row) or not matches:
        match = _RULE.match(row, position)
        if match is None:
            found = repr(row[position : position + 3]) if row else "nothing"
            raise InputError(
                f"state {name}, symbol {len(matches)} (character {start + position + 1}): "
                f"expected a rule such as 1RB or ---, but found {found}"
            )
        matches.append(match)
        position = match.end()
    return matches
