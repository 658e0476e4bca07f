import pytest
import timm
import torch

from lisa_models.analysis.counts import count_model
from tests.manual import run_snippets, snippets


@pytest.mark.parametrize("page", ["models.md", "checkpoints.md"])
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_snippets(f"docs/{page}")
    assert names["model"].num_classes in (2, 10)


def test_the_table_of_sizes_is_current(pytestconfig):
    page = (pytestconfig.rootpath / "docs/models.md").read_text("utf-8")
    for name in timm.list_models("lisa_*", exclude_filters="lisa_vit_*"):
        model = timm.create_model(name, device="meta")
        counts = count_model(model)
        assert f"| `{name}` | {model.img_size[0]} | {counts.parameters:,} | {counts.macs / 1e9:.3f} |" in page


def test_the_pretrained_vits_snippet_runs():
    (code,) = snippets("docs/models.md", "py")
    names = {"timm": timm, "torch": torch}
    with torch.no_grad():
        exec(code.replace("pretrained=True", "depth=1"), names)  # spares the download
    assert names["patches"][0].shape == (1, 384, 64, 96)
