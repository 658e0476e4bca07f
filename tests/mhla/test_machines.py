from itertools import accumulate, islice

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mhla import InputError
from mhla.machines import DFA, Rule, TuringMachine, UniversalDFA, UniversalTuringMachine, run_turing
from tests.mhla.oracles import attention, simulate

each_mode = pytest.mark.parametrize("snapshot", [False, True])
FOUR_STATE_BEAVER = "1RB1LB_1LA0LC_1RZ1LD_1RD0RA"


def random_machine(states, symbols, rng):
    rules = {
        pair: Rule(int(rng.integers(symbols)), int(rng.choice([-1, 1])), int(rng.integers(states)))
        for pair in np.ndindex(states, symbols)
        if rng.random() < 0.9
    }
    return TuringMachine(states, symbols, rules)


@each_mode
@pytest.mark.parametrize(("states", "symbols", "cells"), [(3, 2, 8), (5, 3, 12), (4, 4, 10)])
def test_layer_matches_a_plain_simulator(rng, snapshot, states, symbols, cells):
    layer, outcomes = UniversalTuringMachine(states, symbols, cells, snapshot=snapshot), set()
    for _ in range(50):
        machine = random_machine(int(rng.integers(1, states + 1)), symbols, rng)
        tape, start = rng.integers(symbols, size=cells).tolist(), int(rng.integers(cells))
        run = layer.run(machine, tape, start, max_steps=20)
        visited = [0, *(step.state for step in run.history)]
        trace = list(zip(visited, run.positions(), map(tuple, run.tapes()), strict=True))
        assert (run.outcome, trace) == simulate(machine, tape, start, 20)
        outcomes.add(run.outcome)
    assert outcomes == {"halted", "out_of_tape", "step_limit"}


@each_mode
@pytest.mark.parametrize(
    ("text", "steps", "ones"),
    [
        ("1RB1LB_1LA1RZ", 6, 4),
        ("1RB1RZ_0RC1RB_1LC1LA", 14, 6),
        ("1RB1RH_1LB0RC_1LC1LA", 21, 5),
        (FOUR_STATE_BEAVER, 107, 13),
        ("1RB2LB1RZ_2LA2RB1LB", 38, 9),
        (" 1rb1lb_1la---\r\n", 5, 4),
    ],
)
def test_busy_beavers(snapshot, text, steps, ones):
    run = run_turing(text, snapshot=snapshot)
    assert (run.outcome, run.steps, run.ones) == ("halted", steps, ones)


@pytest.mark.parametrize(("snapshot", "sizes"), [(False, (7, 45, 27)), (True, (11, 63, 62))])
def test_dense_formula_generates_the_same_tokens(rng, snapshot, sizes):
    layer = UniversalTuringMachine(3, 2, 4, snapshot=snapshot)
    tokens = prompt = layer.prompt(TuringMachine.parse("1RB1LB_1LA1RZ"), start=2)
    generated, model = np.array(list(layer.generate(prompt))), layer.to_mhla()
    assert (model.heads, model.width, len(generated)) == sizes
    assert set(np.unique([model.V, model.Q])) <= {-1, 0, 1}
    assert set(np.unique(generated)) == {0, 1}
    while (output := attention(model, tokens)).any():
        tokens = np.vstack([tokens, output])
    assert_array_equal(tokens[len(prompt) :], generated)
    model.V += 1e-4 * rng.standard_normal(model.V.shape)
    assert_array_equal(model.generate(prompt, 100, rounded=True), generated)


def test_snapshots_spell_out_each_configuration():
    machine, cells = TuringMachine.parse(FOUR_STATE_BEAVER), 14
    layer = UniversalTuringMachine(5, 2, cells, snapshot=True)
    tokens = layer.generate(layer.prompt(machine, start=10))
    for state, head, tape in simulate(machine, [0] * cells, 10, 200)[1]:
        printed = list(islice(tokens, cells + 5))[:cells]
        read = {name: [layer._fields.decode(z, name) for z in printed] for name in ("sym", "here", "show")}
        assert (read["show"], read["here"].index(0), tuple(read["sym"])) == ([state] * cells, head, tape)


def test_limits_are_exact():
    assert run_turing(FOUR_STATE_BEAVER, max_steps=107, max_cells=14).outcome == "halted"
    assert run_turing(FOUR_STATE_BEAVER, max_steps=106).outcome == "step_limit"
    assert run_turing(FOUR_STATE_BEAVER, max_cells=13).outcome == "out_of_tape"


@pytest.mark.parametrize("text", ["1RA1RA", "1LA1LA"])
def test_window_grows_to_its_limit(text):
    run = run_turing(text, max_cells=70)
    assert (run.outcome, run.steps, run.ones) == ("out_of_tape", 70, 70)


def test_input_tape_and_more_than_ten_symbols():
    increment = "1RZ" + "".join(f"{symbol + 1}RA" for symbol in range(1, 11)) + "0RA"
    run = run_turing(increment, [9, 10, 11, 1])
    assert run.tapes()[-1, run.start :][:6].tolist() == [10, 11, 0, 2, 1, 0]


def test_h_is_a_state_in_a_table_that_has_it():
    text = "_".join(f"1R{target}---" for target in "BCDEFGHZ")
    assert run_turing(text).steps == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"state A, symbol 0 \(character 1\).*nothing"),
        ("1RB1LB_1XA1RZ", r"state B, symbol 0 \(character 8\).*'1XA'"),
        ("1RB1LB_1LA1R", r"state B, symbol 1 \(character 11\)"),
        ("1RB1LB_1LA", "state A has 2 rules, but state B has 1"),
        ("1RB1LB_1LA1RZ_", "state C, symbol 0"),
        ("1RB2LB_1LA1RZ", "state A, symbol 1: 2LB writes 2"),
        ("1RB1LB_1LA1RD", "state B, symbol 1: 1RD goes to state D"),
        ("_".join(["0RA"] * 27), "27 states"),
    ],
)
def test_malformed_machines_are_named_by_position(text, message):
    with pytest.raises(InputError, match=message):
        TuringMachine.parse(text)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run_turing("1RA1RA", [0, 2]), r"tape\[1\] is 2"),
        (lambda: run_turing("1RA1RA", max_cells=10**12), "over the limit of 16,384"),
        (lambda: TuringMachine(1, 2, {(0, 1): Rule(0, 0, 0)}), r"rules\[0, 1\]"),
        (lambda: DFA([[0, 1], [2, 0]]), r"table\[1, 0\] is 2"),
        (lambda: UniversalDFA(2, 2, 2).run(DFA([[0, 0]]), [0, -1]), r"word\[1\] is -1"),
        (lambda: UniversalDFA(2, 2, 2).run(DFA([[0, 0]]), [0, 0, 0]), "built for"),
    ],
)
def test_bad_programs_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(("bounds", "width", "heads"), [((4, 4, 4), 64, 7), ((8, 3, 16), 126, 6)])
def test_dfa_layer_matches_a_plain_simulator(rng, bounds, width, heads):
    layer = UniversalDFA(*bounds)
    assert (layer.width, layer.heads) == (width, heads)
    for _ in range(100):
        states, letters, length = (
            int(rng.integers(low, high + 1)) for low, high in zip((1, 1, 0), bounds, strict=True)
        )
        table, start = rng.integers(states, size=(states, letters)), int(rng.integers(states))
        word = rng.integers(letters, size=length).tolist()
        assert layer.run(DFA(table, start), word) == list(accumulate(word, table.item, initial=start))[1:]


@pytest.mark.parametrize("kind", [bool, float])
def test_symbols_count_by_their_value(kind):
    symbols = [kind(symbol) for symbol in (1, 0, 1)]
    assert list(UniversalDFA(2, 2, 4).run(DFA([[0, 1], [1, 0]]), symbols)) == [1, 1, 0]
    assert run_turing("1RB1LB_1LA1RZ", symbols).steps == run_turing("1RB1LB_1LA1RZ", [1, 0, 1]).steps
