import pytest
from PIL import Image

from tools import make_imagenette


@pytest.fixture
def source(tmp_path):
    for name in ("val/n1/a", "train/n2/a", "train/n1/b", "train/n1/a"):
        path = tmp_path / "source" / f"{name}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (224, 224), 90).save(path)
    return tmp_path / "source"


def test_the_selection_holds_6000_pictures():
    assert int.from_bytes(bytes.fromhex(make_imagenette.SELECTION.read_text())).bit_count() == 6000


def test_chosen_pictures_are_shrunk_in_their_folders(source, tmp_path, monkeypatch):
    (tmp_path / "bits").write_text("50\n")  # the second and the fourth
    monkeypatch.setattr(make_imagenette, "SELECTION", tmp_path / "bits")
    output = tmp_path / "made"
    make_imagenette.write_shrunk(make_imagenette.chosen_pictures(source), source, output)
    assert sorted(output.rglob("*.JPEG")) == [output / "train/n1/b.JPEG", output / "val/n1/a.JPEG"]
    assert Image.open(output / "val/n1/a.JPEG").getcolors() == [(160 * 160, (90, 90, 90))]


@pytest.mark.parametrize(("output", "message"), [("made", "not an unchanged clone"), ("source", "exists")])
def test_another_source_or_a_used_folder_is_refused(output, message, source, tmp_path, capsys):
    with pytest.raises(SystemExit):
        make_imagenette.main([str(source), str(tmp_path / output)])
    assert message in capsys.readouterr().err and not (tmp_path / "made").exists()
