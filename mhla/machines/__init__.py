"""Single layers of linear attention that run any Turing machine or DFA, given as a prompt."""

from .dfa import DFA, UniversalDFA
from .rules import Rule, TuringMachine
from .turing import Run, Step, UniversalTuringMachine, run_turing

__all__ = [
    "DFA",
    "Rule",
    "Run",
    "Step",
    "TuringMachine",
    "UniversalDFA",
    "UniversalTuringMachine",
    "run_turing",
]
