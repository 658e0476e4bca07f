"""What `pretrained=True` advises where no weights have been published."""

import re
import shlex

import pytest
import timm
import typer

from lisa_models.cli.app import build_app
from lisa_models.errors import InputError
from lisa_models.models.build import TEACHERS

WITHOUT_WEIGHTS = [name for name in timm.list_models("lisa_*") if not timm.is_model_pretrained(name)]


@pytest.mark.parametrize("name", WITHOUT_WEIGHTS)
def test_the_advised_command_parses_and_writes_the_advised_folder(name):
    with pytest.raises(InputError) as refusal:
        timm.create_model(name, pretrained=True)
    _, command, *words = shlex.split(re.search("`(lisa .+?)`", str(refusal.value))[1])
    given = typer.main.get_command(build_app()).commands[command].make_context(command, words).params
    assert f"'local-dir:{given['output']}', pretrained=True" in str(refusal.value)


@pytest.mark.parametrize("name", [*TEACHERS])
def test_a_teacher_is_published_and_has_its_hosts_shape(name):
    assert timm.get_pretrained_cfg(TEACHERS[name]).hf_hub_id
    teacher, host = (timm.create_model(model, device="meta") for model in (TEACHERS[name], name))
    shapes = [
        {k: t.shape for k, t in model.state_dict().items() if ".mlp." in k} for model in (teacher, host)
    ]
    assert shapes[0] == shapes[1] != {}
