"""Single layers of linear attention that run any Turing machine or DFA, given as a prompt."""

from .dfa import DFA, UniversalDFA
from .turing import Rule, Run, Step, TuringMachine, UniversalTuringMachine, run_turing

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
