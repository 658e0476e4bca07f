"""`lisa run`, the recipes and the Slurm launcher. TIMM_CHECKOUT names a clone of timm, for its scripts."""

import csv
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import yaml
from torch.distributed.run import get_args_parser

from lisa_models.analysis.paper import PAPER_ROWS, paper_row
from lisa_models.errors import InputError
from lisa_models.training.demo import unpack_sample
from lisa_models.training.timm_scripts import RECIPES, find_recipe, run_script

LISA_RUN = ["-m", "lisa_models", "run"]
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.fixture
def checkout():
    if "TIMM_CHECKOUT" not in os.environ:
        pytest.skip("timm's scripts are not on PyPI, and TIMM_CHECKOUT does not name a clone that has them")
    return Path(os.environ["TIMM_CHECKOUT"]).resolve()


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def recipes():
    return [yaml.safe_load(path.read_text()) for path in sorted(RECIPES.glob("*.yaml"))]


def test_each_row_of_the_paper_has_a_recipe():
    assert len(recipes()) == len(PAPER_ROWS)
    for (name, attention), row in PAPER_ROWS.items():
        recipe = yaml.safe_load(find_recipe(name.replace("lisa", attention)).read_text())
        options = {"drop_path_rate": recipe["drop_path"], **recipe["model_kwargs"]}
        assert paper_row(timm.create_model(recipe["model"], device="meta", **options)) == row


def test_recipes_differ_only_in_their_model():
    shared = [
        {k: v for k, v in r.items() if k not in ("model", "model_kwargs", "drop_path")} for r in recipes()
    ]
    first = shared[0]
    assert all(other == first for other in shared)
    learning_rate = first["lr_base"] * 8 * first["batch_size"] / first["lr_base_size"]
    assert (first["epochs"], first["warmup_epochs"], learning_rate) == (300, 20, 1e-3)


@pytest.mark.slow
def test_train_py_knows_every_key_and_type(checkout):
    """train.py itself accepts a misspelt key, or 1e-8 read as a string, in silence."""
    actions = {
        action.dest: action for action in runpy.run_path(str(checkout / "train.py"))["parser"]._actions
    }
    for recipe in recipes():
        for key, value in recipe.items():
            if actions[key].type in (int, float):
                assert type(value) is actions[key].type, key


def test_the_script_gets_its_arguments_the_models_and_the_exit_status(tmp_path):
    script = tmp_path / "my script.py"
    script.write_text(
        "import json, sys, timm\n"
        "print(json.dumps([__name__, timm.is_model('lisa_pvt_tiny'), *sys.argv[1:]]))\n"
        "sys.exit(3)\n"
    )
    arguments = ["--help", "two words", "-c", "lisa_pvt_tiny", "--config=lisa_pvt_tiny", "--", "$HOME"]
    done = subprocess.run([sys.executable, *LISA_RUN, script, *arguments], capture_output=True, text=True)
    arguments[3:5] = str(RECIPES / "lisa_pvt_tiny.yaml"), f"--config={RECIPES / 'lisa_pvt_tiny.yaml'}"
    assert (done.returncode, json.loads(done.stdout)) == (3, ["__main__", True, *arguments])


def test_a_missing_script_or_recipe_names_the_remedy(tmp_path):
    with pytest.raises(InputError, match="git clone"):
        run_script(tmp_path / "train.py", [])
    with pytest.raises(InputError, match="lisa list --recipes"):
        find_recipe("lisa_pvt_tinny")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_validate_py_reproduces_the_score_of_train_py(checkout, tmp_path, ranks):
    unpack_sample(tmp_path / "data")
    for image in tmp_path.glob("data/*/*/*.png"):
        if int(image.stem) >= 8:
            image.unlink()
    common = ["--data-dir=data", "--num-classes=10", "--img-size=32", "-b=8", "--device=cpu", "--workers=1"]
    train = [
        checkout / "train.py",
        "-c",
        "lisa_pvt_tiny",
        *common,
        "--epochs=1",
        "--output=.",
        "--experiment=run",
    ]
    python(*(TWO_RANKS if ranks == 2 else []), *LISA_RUN, *train, cwd=tmp_path)
    validate = [checkout / "validate.py", "--model=lisa_pvt_tiny", "--checkpoint=run/last.pth.tar", *common]
    python(*LISA_RUN, *validate, "--results-file=score.csv", cwd=tmp_path)
    (trained,), (validated,) = (
        csv.DictReader((tmp_path / name).read_text().splitlines())
        for name in ("run/summary.csv", "score.csv")
    )
    for score in ("top1", "top5"):
        assert float(validated[score]) == pytest.approx(float(trained[f"eval_{score}"]), abs=1e-3)

    (run,) = json.loads(python("-m", "lisa_models", "tables", "run", "--json", cwd=tmp_path))["other_runs"]
    assert run["scores"] == {"top-1": float(trained["eval_top1"])}
    assert run["reasons"] == ["img_size: 32, not None", "num_classes: 10, not 1000", "epochs: 1, not 300"]

    trained_state = timm.models.load_state_dict(str(tmp_path / "run/last.pth.tar"))
    features = timm.create_model(
        "lisa_pvt_tiny", features_only=True, checkpoint_path=tmp_path / "run/last.pth.tar"
    )
    assert all(torch.equal(t, trained_state[name]) for name, t in features.model.state_dict().items())


@pytest.mark.slow
def test_benchmark_py(checkout, tmp_path):
    options = ["--model=lisa_pvt_tiny", "--device=cpu", "--img-size=32", "-b=2", "--bench=both"]
    output = python(
        *LISA_RUN,
        checkout / "benchmark.py",
        *options,
        "--num-warm-iter=1",
        "--num-bench-iter=5",
        cwd=tmp_path,
    )
    result = json.loads(output.partition("--result")[2])
    assert result["param_count"] == 12.16 and result["train_samples_per_sec"] > 0


def test_slurm_launcher_starts_one_torchrun_per_node(tmp_path, pytestconfig):
    """Slurm is stood in for by two scripts, so this checks the command line only."""
    for name, body in {"scontrol": "echo node-a; echo node-b", "srun": 'printf "%s\\n" "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{os.defpath}",
        "SLURM_JOB_ID": "123",
        "SLURM_JOB_NODELIST": "node-[a-b]",
    }
    launcher = ["bash", pytestconfig.rootpath / "tools/slurm_train.sh", "train.py", "--data-dir", "my data"]
    words = subprocess.run(
        launcher, env=environment, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    parsed = get_args_parser().parse_args(words[words.index("torch.distributed.run") + 1 :])
    assert (parsed.nnodes, parsed.rdzv_endpoint, parsed.module) == ("2", "node-a:20123", True)
    assert [parsed.training_script, *parsed.training_script_args] == ["lisa_models", "run", *launcher[2:]]
