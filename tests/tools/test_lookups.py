import json

import numpy as np
import pytest
import torch

from lisa_models.runtime.hardware import Precision, choose_hardware
from tools import lookups, trials
from tools.lookup_task import deal, guessing

SMALL = ["--steps=2", "--batch-size=4", "--width=16", "--heads=2", "--blocks", "1", "--device=cpu"]


def read_cards(picture):
    """Each card's name, pointer, prize and k, from its pixels alone."""
    patches = [picture[:, y : y + 4, x : x + 4].reshape(3, 16) for y in (0, 4) for x in (0, 4, 8, 12)]
    return [(*patch[:, :8].argmax(1), patch[:, 12:].min(0).argmax() + 1) for patch in patches]


def test_the_answers_follow_from_the_pixels():
    puzzles = deal(50, 7)
    for picture, lengths, answers in zip(*(part.numpy() for part in puzzles), strict=True):
        cards = read_cards(picture)
        by_name = {card[0]: card for card in cards}
        for card, length, answer in zip(cards, lengths, answers, strict=True):
            chain = [card]
            for _ in range(card[3]):
                chain.append(by_name[chain[-1][1]])
            assert (card[3], chain[-1][2]) == (length, answer)
            assert len(set(chain)) == length + 1
    assert torch.equal(puzzles.pictures, deal(50, 7).pictures)
    assert not torch.equal(puzzles.pictures, deal(50, 8).pictures)


def test_guessing_is_what_the_commonest_prize_scores():
    puzzles, right = deal(1000, 7), []
    for picture, answers in zip(puzzles.pictures.numpy(), puzzles.answers.numpy(), strict=True):
        prizes = [card[2] for card in read_cards(picture)]
        right += [np.bincount(np.delete(prizes, i)).argmax() == answers[i] for i in range(8)]
    assert np.mean(right) == pytest.approx(guessing(), abs=0.015)


@pytest.mark.parametrize("variant", trials.every_attention())
def test_every_attention_takes_the_task(variant):
    model = lookups.build(variant, 1, 16, 2)
    losses, _ = lookups.answer(model, deal(2, 7), choose_hardware("cpu", Precision.fp32))
    losses.mean().backward()
    assert losses.shape == (2, 8) and model.blocks[0].attn.qkv.weight.grad.abs().sum() > 0


@pytest.mark.slow
def test_one_softmax_block_learns_one_look_up_and_no_more():
    settings = {"steps": 1500, "batch_size": 32, "width": 64, "heads": 2}
    scores = lookups.train(settings, choose_hardware("cpu", Precision.fp32), "softmax", 1, 0.009, 1000)
    assert scores["accuracy"][0] > 95 and max(scores["accuracy"][1:]) < 50


def test_the_rate_is_chosen_on_a_seed_that_is_not_reported(tmp_path, capsys):
    def run(*more):
        lookups.main([*SMALL, "--variants", "hops-2", "softmax", f"--output={tmp_path}", *more])
        return json.loads((tmp_path / "results.json").read_bytes())["trials"]

    first = run("--rates", "1e-5", "0.01", "--seeds=1")
    capsys.readouterr()
    done = run("--rates", "0.01", "1e-5", "--seeds=2")
    assert done[:6] == first and len(done) == 8
    table, means = capsys.readouterr().out, {}
    for variant in ("hops-2", "softmax"):
        *searched, one, two = (trial for trial in done if trial["variant"] == variant)
        rate = min(searched, key=lambda trial: trial["loss"])["lr"]
        assert [(trial["seed"], trial["lr"]) for trial in (one, two)] == [(1, rate), (2, rate)]
        assert (
            f"| 1 | {variant} | {rate} | 2 | {(one['accuracy'][0] + two['accuracy'][0]) / 2:.0f} ±" in table
        )
        means[variant] = np.mean([one["accuracy"], two["accuracy"]])
    assert f"| {means['softmax'] - means['hops-2']:+.1f} ±" in table


def test_a_rate_that_diverged_is_not_chosen():
    tried = [{"lr": 0.1, "loss": float("nan")}, {"lr": 0.01, "loss": 2.0}]
    assert (
        lookups.best_rate([t | {"variant": "lisa", "blocks": 1, "seed": 0} for t in tried], "lisa", 1) == 0.01
    )
