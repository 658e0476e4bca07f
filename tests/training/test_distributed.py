import subprocess

import pytest

from tests.training import two_ranks
from tests.training.commands import QUICK_DEMO, TINY, TORCHRUN, assert_same_run, lisa, metrics, torchrun

EXACT = [*TINY, "--model-kwargs=drop_path_rate=0", "--precision=fp32"]


@pytest.fixture(scope="module")
def in_two_ranks(colours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = ["train", colours, *EXACT, "--output", folder / "run"]
    result = torchrun(two_ranks.__file__, folder / "store", colours, *command)
    assert result.returncode == 0, result.stderr
    return result, folder / "run"


def test_two_ranks_learn_what_one_does(in_two_ranks, colours, tmp_path):
    """Batches of 7 and 9 validation images both split unevenly."""
    result, run = in_two_ranks
    assert result.stderr.count("in each of 2 processes") == result.stdout.count("Top-1") == 1
    lisa("train", colours, *EXACT, "--output", tmp_path)
    for two, one in zip(metrics(run), metrics(tmp_path), strict=True):
        assert two == pytest.approx(one, rel=1e-3)


def test_every_trainable_tensor_gets_a_gradient(in_two_ranks):
    assert in_two_ranks[0].stdout.count("passed") == len(two_ranks.HOSTS) * len(two_ranks.VARIANTS)


@pytest.mark.slow
def test_two_ranks_run_the_demo(tmp_path):
    result = torchrun("-m", "lisa_models", "train", "--demo", *QUICK_DEMO, "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "predictions.png").is_file()


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_refuse_together(colours, tmp_path):
    arguments = ["-m", "lisa_models", "train", colours, *TINY, "--epochs", "10", "--output"]
    assert torchrun(*arguments, tmp_path / "left-alone").returncode == 0
    refused = torchrun(*arguments, tmp_path / "left-alone")
    assert refused.returncode != 0 and "holds another run" in refused.stderr

    with subprocess.Popen(
        [*TORCHRUN, *arguments, tmp_path / "stopped"], stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr:
            if line.startswith("epoch  3/"):
                process.terminate()  # torchrun passes it on to both ranks, which die at once
    assert len(metrics(tmp_path / "stopped")) < 10
    assert torchrun(*arguments, tmp_path / "stopped", "--resume").returncode == 0
    assert_same_run(tmp_path / "stopped", tmp_path / "left-alone")
