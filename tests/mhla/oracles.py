"""Plain definitions that share no code with the package."""

import numpy as np


def attention(model, sequence):
    """The paper's Equation 5, with tokens as columns."""
    Z = np.asarray(sequence, dtype=float).T
    return sum(V @ Z @ (Z.T @ Q @ Z[:, -1]) for V, Q in zip(model.V, model.Q, strict=True))


def label(model, X):
    return np.array([attention(model, sequence) for sequence in X])


def design(X):
    """The features of Algorithm 2, one row a sequence."""
    rows = []
    for tokens in X:
        width = tokens.shape[1]
        pairs = [tokens[:, j] @ tokens[:, k] for j in range(width) for k in range(j, width)]
        rows.append(np.outer(pairs, tokens[-1]).ravel())
    return np.array(rows)


def weights(model):
    return sum(np.outer(V, Q) for V, Q in zip(model.V, model.Q, strict=True))


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def simulate(machine, tape, head, max_steps):
    """The outcome, and (state, head, tape) at the start and after each step."""
    tape, state = list(tape), 0
    trace = [(state, head, tuple(tape))]
    while (state, tape[head]) in machine.rules:
        if len(trace) > max_steps:
            return "step_limit", trace
        tape[head], move, state = machine.rules[state, tape[head]]
        head += move
        trace.append((state, head, tuple(tape)))
        if not 0 <= head < len(tape):
            return "out_of_tape", trace
    return "halted", trace
