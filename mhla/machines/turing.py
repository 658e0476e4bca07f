"""A universal Turing machine in one layer of linear attention.

S is an additive memory. A token overwrites a value by holding both the new value and the old one, so that the
sum of (new − old) over all tokens is the current value. The construction is ours, not the paper's.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from .. import DEFAULT_MAX_CELLS, DEFAULT_MAX_STEPS, InputError
from ._layer import Fields, Head, SparseLayer, pair_heads, shift, split_pair, total

Outcome = Literal["halted", "out_of_tape", "step_limit"]
_FIRST_WINDOW = 16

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
        names, symbols = ascii_uppercase[: len(rows)], len(_RULE.findall(rows[0]))
        rules, start = {}, len(text) - len(text.lstrip())
        for state, row in enumerate(rows):
            matches = _split_rules(row, names[state], start)
            start += len(row) + 1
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


class Step(NamedTuple):
    """One step: `symbol` is written to `cell`, the head moves by `move`, and the machine enters `state`."""

    cell: int
    symbol: int
    move: int
    state: int


@dataclass(frozen=True)
class Run:
    """A computation as read from the generated tokens. Cells count from the left edge of the window."""

    outcome: Outcome
    history: list[Step]
    initial_tape: tuple[int, ...]
    start: int
    tokens: int
    width: int
    heads: int

    @property
    def steps(self) -> int:
        return len(self.history)

    @property
    def ones(self) -> int:
        """The busy-beaver score: the number of cells that are not blank at the end."""
        return int(np.count_nonzero(self.tapes([self.steps])))

    def positions(self) -> np.ndarray:
        """The head's cell at the start and after each step."""
        return np.cumsum([self.start, *(step.move for step in self.history)])

    def tapes(self, times: Iterable[int] | None = None) -> np.ndarray:
        """The tape after each of the given numbers of steps, in ascending order; by default after 0, 1, …."""
        tape, done, rows = np.array(self.initial_tape, dtype=np.int16), 0, []
        for time in range(self.steps + 1) if times is None else sorted(times):
            for step in self.history[done:time]:
                tape[step.cell] = step.symbol
            done = time
            rows.append(tape.copy())
        return np.array(rows)


class UniversalTuringMachine(SparseLayer):
    """The layer that runs every machine of at most this many states and symbols, on `cells` cells.

    A step takes four tokens: read, pair, write and move. With `snapshot`, the layer also prints the tape
    before each step, as the paper's Lemma B.1 asks, for cells + 5 tokens a step.
    """

    def __init__(self, states: int, symbols: int, cells: int, *, snapshot: bool = False) -> None:
        if min(states, symbols, cells) < 1:
            raise InputError(f"states, symbols and cells must be at least 1, not {(states, symbols, cells)}")
        self.states, self.symbols, self.cells, self.snapshot = states, symbols, cells, snapshot
        fields = Fields(
            **dict.fromkeys(["rkey", "pair"], states * symbols),
            **dict.fromkeys(["rnext", "state", "oldstate"], states),
            **dict.fromkeys(["rwrite", "new", "old", "read"], symbols),
            **dict.fromkeys(["cell", "pos", "oldpos"], cells),
            **dict.fromkeys(["rmove", "move"], 2),
            **(dict(show=states, sym=symbols, id=cells, scan=cells, fetch=cells, here=1) if snapshot else {}),
        )
        heads = _step_heads(fields, symbols, read_from="fetch" if snapshot else "pos")
        super().__init__(fields, heads + _snapshot_heads(fields, cells) if snapshot else heads)

    def prompt(self, machine: TuringMachine, tape: Sequence[int] = (), start: int = 0) -> np.ndarray:
        """A token for each rule, one for each cell, and the start token. `tape` is padded with blanks."""
        if machine.states > self.states or machine.symbols > self.symbols:
            raise InputError(
                f"the machine has {machine.states} states and {machine.symbols} symbols, "
                f"but this layer was built for {self.states} and {self.symbols}"
            )
        if len(tape) > self.cells or start not in range(self.cells):
            raise InputError(
                f"a tape of {len(tape)} cells with start {start} does not fit {self.cells} cells"
            )
        encode = self._fields.encode
        tokens = [
            encode(rkey=state * self.symbols + symbol, rnext=next_state, rwrite=write, rmove=int(move > 0))
            for (state, symbol), (write, move, next_state) in machine.rules.items()
        ]
        for cell, symbol in enumerate(self._padded(tape)):
            if symbol not in range(machine.symbols):
                raise InputError(
                    f"tape[{cell}] is {symbol!r}, but the symbols are 0 to {machine.symbols - 1}"
                )
            tokens.append(encode(cell=cell, new=symbol, **({"id": cell} if self.snapshot else {})))
        return np.array([*tokens, encode(pos=start, state=0)])

    def run(
        self,
        machine: TuringMachine,
        tape: Sequence[int] = (),
        start: int = 0,
        *,
        max_steps: int = DEFAULT_MAX_STEPS,
        on_step: Callable[[int], None] | None = None,
    ) -> Run:
        """Generate from the prompt and decode the tokens. `on_step` is told the number of steps so far."""
        if max_steps < 0:
            raise InputError(f"max_steps is {max_steps}; it must be 0 or more")
        decode = self._fields.decode
        history: list[Step] = []
        outcome: Outcome = "halted"
        tokens = 0
        for token in self.generate(self.prompt(machine, tape, start)):
            tokens += 1
            if (move := decode(token, "move")) is not None:
                if len(history) == max_steps:
                    outcome = "step_limit"
                    break
                cell, symbol, state = (decode(token, name) or 0 for name in ("cell", "new", "state"))
                history.append(Step(cell, symbol, 2 * move - 1, state))
                if on_step:
                    on_step(len(history))
            elif decode(token, "oldpos") is not None and decode(token, "pos") is None:
                outcome = "out_of_tape"
        return Run(outcome, history, self._padded(tape), start, tokens, self.width, self.heads)

    def _padded(self, tape: Sequence[int]) -> tuple[int, ...]:
        return (*tape, *[0] * (self.cells - len(tape)))


def _step_heads(f: Fields, symbols: int, read_from: str) -> list[Head]:
    symbol_change, position_change = f["new"] - f["old"], f["pos"] - f["oldpos"]
    rule_state, rule_symbol = split_pair(f["rkey"], symbols)
    rule = f.write(state=f["rnext"], new=f["rwrite"], move=f["rmove"], oldstate=rule_state, old=rule_symbol)
    left, right = (f.write(pos=shift(position_change, by), oldpos=position_change) for by in (-1, 1))
    return [
        Head(f[read_from], f["cell"], f.write(read=symbol_change)),
        *pair_heads(f, symbols),
        Head(f["pair"], f["rkey"], rule),
        Head(total(f["pair"]), total(f["pos"]), f.write(cell=position_change)),  # where the rule writes
        Head(f["move"][[0]], total(f["pos"]), left),
        Head(f["move"][[1]], total(f["pos"]), right),
    ]


def _snapshot_heads(f: Fields, cells: int) -> list[Head]:
    position_change = f["pos"] - f["oldpos"]
    # The cell to print: the first after a move, and then each in turn.
    next_cell = sparse.vstack([total(f["pos"]), f["scan"][:-1]], format="csr")
    return [
        Head(next_cell, f["cell"], f.write(scan=f["id"], sym=f["new"] - f["old"])),
        Head(next_cell, position_change, f.write(here=total(f["pos"]))),
        Head(total(next_cell), total(f["state"]), f.write(show=f["state"] - f["oldstate"])),
        Head(f["scan"][[cells - 1]], total(f["pos"]), f.write(fetch=position_change)),
    ]


def run_turing(
    machine: TuringMachine | str,
    tape: Sequence[int] = (),
    *,
    snapshot: bool = False,
    max_steps: int = DEFAULT_MAX_STEPS,
    max_cells: int = DEFAULT_MAX_CELLS,
    on_step: Callable[[int], None] | None = None,
) -> Run:
    """Run a machine through the layer, with the head on the first cell of `tape`, finding a window that fits.

    A machine that leaves its window starts again in one twice as large, so the result is a single generation.
    The outcome is "out_of_tape" only if the input and the visited cells span more than `max_cells`.
    """
    machine = TuringMachine.parse(machine) if isinstance(machine, str) else machine
    if max_cells < max(1, len(tape)):
        raise InputError(f"max_cells is {max_cells}, but the input alone needs {max(1, len(tape))}; raise it")
    # Refuse an oversized limit or a bad symbol now, and by its place in the caller's tape.
    UniversalTuringMachine(machine.states, machine.symbols, max_cells, snapshot=snapshot)
    UniversalTuringMachine(machine.states, machine.symbols, max(1, len(tape))).prompt(machine, tape)

    first, last = 0, max(0, len(tape) - 1)  # the cells known to be needed, counted from the start
    while True:
        span = last - first + 1
        cells = min(max_cells, max(_FIRST_WINDOW, 2 * span))
        start = (cells - span) // 2 - first
        layer = UniversalTuringMachine(machine.states, machine.symbols, cells, snapshot=snapshot)
        run = layer.run(machine, [*[0] * start, *tape], start, max_steps=max_steps, on_step=on_step)
        visited = run.positions() - start
        first, last = min(first, int(visited.min())), max(last, int(visited.max()))
        if run.outcome != "out_of_tape" or last - first >= max_cells:
            return run
