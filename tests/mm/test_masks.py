"""What the mask template's pipeline and evaluator make of pictures and masks."""

import ast
import re

import numpy as np
import pytest
import tifffile
import torch
from mmcv.transforms import LoadImageFromFile
from mmengine.dataset import Compose
from mmengine.registry import DATASETS, DefaultScope
from mmengine.runner import Runner
from mmseg.datasets.transforms import PhotoMetricDistortion, Resize
from mmseg.evaluation import IoUMetric
from PIL import ExifTags, Image

from lisa_models.errors import InputError
from lisa_models.mm.masks import check_training_labels, checked_labels
from lisa_models.mm.pictures import check_pictures, upright_size
from tests.mm.starting import FirstStep, dataset_of, edited, said, start
from tests.mm.support import SEG_TEMPLATE, copy_template, picture, write_masks
from tests.pictures.forms import write_png


@pytest.fixture
def root(tmp_path):
    return write_masks(tmp_path)


def masks_in(root, split="val", **settings):
    return dataset_of(edited(SEG_TEMPLATE, root, size=64, **settings), split)


def labels_of(sample):
    return sample["data_samples"].gt_sem_seg.data[0].numpy()


def square(index):
    return np.asarray(picture(index)[0])[..., 0] > 128


def tagged(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("reduce_zero_label", [False, True])
def test_one_class_is_told_to_name_the_background(root, reduce_zero_label):
    with pytest.raises(InputError, match="Name the background") as refusal:
        masks_in(root, classes=["crack"], reduce_zero_label=reduce_zero_label)
    advice = re.findall(r"(\w+) = (\[.*\]|\w+)", str(refusal.value))
    dataset = masks_in(root, **{name: ast.literal_eval(value) for name, value in advice})
    check_training_labels(dataset, checked_labels(dataset))
    assert dataset.metainfo["classes"] == ["background", "crack"]
    np.testing.assert_array_equal(labels_of(dataset[1]), square(1))


def test_both_remedies_for_one_label_too_many_work(root):
    Image.fromarray(square(0) * np.uint8(2)).save(root / "annotations/validation/0.png")
    with pytest.raises(InputError, match=r"put 'background' first.*reduce_zero_label=True"):
        checked_labels(masks_in(root, classes=["a", "b"]))
    for settings, outside, inside in (
        ({"classes": ["background", "a", "b"]}, 0, 2),
        ({"classes": ["a", "b"], "reduce_zero_label": True}, 255, 1),
    ):
        dataset = masks_in(root, **settings)
        check_training_labels(dataset, checked_labels(dataset))
        np.testing.assert_array_equal(labels_of(dataset[0]), np.where(square(0), inside, outside))


@pytest.mark.parametrize(("reduce_zero_label", "most"), [(False, 255), (True, 254)])
def test_labels_past_eight_bits_are_refused_and_the_last_one_survives(root, reduce_zero_label, most):
    path, classes = root / "annotations/validation/0.png", [f"c{index}" for index in range(300)]
    Image.fromarray(square(0) * np.uint16(299)).save(path)
    with pytest.raises(InputError, match=f"300 classes.*at most {most}"):
        masks_in(root, classes=classes, reduce_zero_label=reduce_zero_label)
    dataset = masks_in(root, classes=classes[:most], reduce_zero_label=reduce_zero_label)
    with pytest.raises(InputError, match="label 299"):
        dataset[0]
    Image.fromarray(square(0) * np.uint16(254)).save(path)
    assert set(labels_of(dataset[0])[square(0)]) == {most - 1}


@pytest.mark.parametrize(("value", "dtype"), [(0.5, np.float32), (np.nan, np.float32), (-1, np.int32)])
def test_a_label_that_a_cast_would_change_is_refused(root, value, dtype):
    (root / "annotations/validation/0.png").unlink()
    Image.fromarray(np.full((64, 80), value, dtype)).save(root / "annotations/validation/0.tif")
    with pytest.raises(InputError, match=f"holds the label {value}"):
        checked_labels(masks_in(root))


def with_palette(labels, palette):
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(palette)
    return image


WRITERS = {
    "booleans.tif": tifffile.imwrite,  # with white as zero
    "inverted.tif": lambda path, mask: tifffile.imwrite(path, np.uint8(mask), photometric="miniswhite"),
    "deep.tif": lambda path, mask: tifffile.imwrite(path, np.uint16(mask), photometric="miniswhite"),
    "bits.tif": lambda path, mask: Image.fromarray(mask).save(path, compression="group4"),
    "palette.bmp": lambda path, mask: with_palette(mask, [0, 0, 0, 255, 255, 255]).save(path),
}


@pytest.mark.parametrize("form", WRITERS)
def test_the_labels_are_the_stored_values_whatever_shades_they_show(root, form):
    (root / "annotations/validation/0.png").unlink()
    WRITERS[form](root / f"annotations/validation/0{form[-4:]}", square(0))
    dataset = masks_in(root)
    assert checked_labels(dataset) == {0, 1}
    np.testing.assert_array_equal(labels_of(dataset[0]), square(0))


def test_a_mask_with_a_page_for_each_class_is_refused(root):
    (root / "annotations/validation/0.png").unlink()
    tifffile.imwrite(root / "annotations/validation/0.tif", np.uint8([~square(0), square(0)]))
    with pytest.raises(InputError, match=r"1 of 4 masks, such as .*0\.tif, hold several pages"):
        checked_labels(masks_in(root))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_mask_turns_with_its_photograph(root, suffix, mm_log):
    stored = {3: lambda a: a[::-1, ::-1], 2: np.fliplr, 6: np.rot90, 8: lambda a: np.rot90(a, -1)}
    for index, (orientation, turn) in enumerate(stored.items()):
        for kind, pixels in (("images", np.asarray(picture(index)[0])), ("annotations", square(index))):
            (root / kind / f"validation/{index}.png").unlink()
            path = root / kind / f"validation/{index}{'.jpg' if kind == 'images' else suffix}"
            Image.fromarray(turn(pixels).astype(np.uint8)).save(path, exif=tagged(orientation))
    config = edited(SEG_TEMPLATE, root)
    del config.val_dataloader.dataset.pipeline[1:3]  # no resizing
    dataset = dataset_of(config)
    check_pictures(dataset)
    for index in range(4):
        np.testing.assert_array_equal(labels_of(dataset[index]), square(index))
        np.testing.assert_array_equal(dataset[index]["inputs"][0] > 128, square(index))
    assert said(mm_log) == ""


def test_a_loader_that_contradicts_its_dataset_is_named(root):
    config = edited(SEG_TEMPLATE, root)
    config.train_dataloader.dataset.pipeline[1].reduce_zero_label = True
    with pytest.raises(InputError, match="another reduce_zero_label"):
        dataset_of(config, "train")


def test_a_turned_photograph_with_a_plain_mask_is_refused_until_its_way_up_is_given(root):
    picture(0)[0].rotate(180).save(root / "images/validation/0.png", exif=tagged(3))
    config = edited(SEG_TEMPLATE, root, size=64)
    with pytest.raises(InputError, match=r"0\.png is turned by its EXIF.*upright_masks=True"):
        dataset_of(config)
    config.val_dataloader.dataset.upright_masks = True
    np.testing.assert_array_equal(labels_of(dataset_of(config)[0]), square(0))


def test_mmsegs_own_datasets_name_what_their_loader_would_misread(root):
    def stock():
        settings = {**edited(SEG_TEMPLATE, root).val_dataloader.dataset, "img_suffix": ".png"}
        with DefaultScope.overwrite_default_scope("mmseg"):
            return DATASETS.build(settings | {"type": "BaseSegDataset"})

    path = root / "annotations/validation/0.png"
    Image.open(path).save(path, exif=tagged(3))
    with pytest.raises(InputError, match=r"EXIF orientation.*MaskFolderDataset"):
        checked_labels(stock())
    np.testing.assert_array_equal(labels_of(masks_in(root)[0]), square(0)[::-1, ::-1])
    Image.new("L", (8, 8)).save(path)
    with pytest.raises(InputError, match=r"loads as \(80, 64\), and its mask .* \(8, 8\)"):
        check_pictures(stock())


def test_linked_folders_are_followed_and_what_is_left_out_is_counted(root, mm_log):
    for kind in ("images", "annotations"):
        (root / kind / "validation/more").symlink_to(root / kind / "training")
    (root / "images/validation/3.png").rename(root / "images/validation/3.unknown")
    names = [record["img_path"] for record in masks_in(root).load_data_list()]
    assert len(names) == 7 and sum("/more/" in name for name in names) == 4
    assert "3.unknown" in said(mm_log) and re.search(
        r"1 masks, such as .*3\.png, have no image", said(mm_log)
    )


def test_palettes_that_hide_the_labels_are_named(root, mm_log):
    folder, classes = root / "annotations/validation", ["a", "b", "c"]
    with_palette(square(0), [0, 0, 0, 2, 2, 2]).save(folder / "0.png")
    with pytest.raises(InputError, match="shows the label 1 as the grey 2"):
        checked_labels(masks_in(root, classes=classes))
    Image.open(folder / "0.png").convert("L").save(folder / "0.png")
    assert labels_of(masks_in(root, classes=classes)[0]).max() == 2

    with_palette(square(0), [0, 0, 0, 255, 255, 255]).save(folder / "0.png")
    assert checked_labels(masks_in(root)) == {0, 1} and said(mm_log) == ""
    with_palette(square(1), [0, 0, 0, 255, 0, 0]).save(folder / "1.png")
    with pytest.raises(InputError, match="one palette"):
        checked_labels(masks_in(root))
    Image.fromarray(np.asarray(Image.open(folder / "1.png"))).save(folder / "1.png")
    np.testing.assert_array_equal(labels_of(masks_in(root)[1]), square(1))
    assert checked_labels(masks_in(root)) == {0, 1}


def test_labels_kept_only_in_transparency_are_refused(root):
    for index, path in enumerate(sorted(root.glob("annotations/training/*"))):
        Image.fromarray(np.dstack([np.zeros((64, 80, 3)), square(index)]).astype(np.uint8)).save(path)
    dataset = masks_in(root, "train")
    with pytest.raises(InputError, match="no two classes"):
        check_training_labels(dataset, checked_labels(dataset))


def deepen(root):
    for path in root.glob("images/*/*"):
        Image.fromarray(np.asarray(Image.open(path))[..., 0].astype(np.uint16)).save(path)


def test_dim_sixteen_bit_pictures_are_refused_and_the_advice_gives_the_eight_bit_result(root, mm_log):
    expected = masks_in(root)[0]["inputs"]
    deepen(root)
    with pytest.raises(InputError, match="values run from 20 to 230") as refusal:
        check_pictures(masks_in(root))
    advice = re.search(r"pixel_range = (\(.*?\))", str(refusal.value))
    dataset = masks_in(root, pixel_range=ast.literal_eval(advice[1]))
    check_pictures(dataset)
    assert (dataset[0]["inputs"] - expected).abs().max() < 1 and said(mm_log) == ""


def test_a_config_with_mmcvs_own_reader_is_told_of_ours(root):
    config = edited(SEG_TEMPLATE, root, size=64)
    config.val_dataloader.dataset.pipeline[0] = {"type": "LoadImageFromFile"}
    Image.new("RGB", (80, 64), (200, 100, 0)).save(root / "images/validation/0.png")
    assert torch.equal(dataset_of(config)[0]["inputs"], masks_in(root)[0]["inputs"])  # both give BGR
    deepen(root)
    with pytest.raises(InputError, match=r"imdecode_backend='lisa', pixel_range = \(0, 255\)"):
        check_pictures(dataset_of(config))


def test_the_inferencers_read_as_training_did(root):
    config = edited(SEG_TEMPLATE, root, pixel_range=(0, 255))
    deepen(root)
    for scope in ("mmseg", "mmdet"):
        with DefaultScope.overwrite_default_scope(scope):
            load = Compose([{**config.test_pipeline[0], "type": "InferencerLoader"}])
        np.testing.assert_array_equal(load(str(root / "images/training/0.png"))["img"], picture(0)[0])
        assert load(np.ones((4, 4, 3)))["img"].sum() == 48


@pytest.mark.parametrize("action", [Runner.train, Runner.test])
def test_bad_validation_data_is_found_before_training_and_before_testing(root, action):
    config, path = (
        copy_template(SEG_TEMPLATE, root, data_root=root, size=64),
        root / "images/validation/2.png",
    )
    whole = path.read_bytes()
    path.write_bytes(whole[:80])
    with pytest.raises(InputError, match=r"cannot read .*2\.png"):
        start(config, root, action=action)
    path.write_bytes(whole)
    if action is Runner.test:
        with pytest.raises(FirstStep):
            start(config, root, action=action)
        Image.new("L", (80, 64), 7).save(root / "annotations/validation/2.png")
        with pytest.raises(InputError, match="label 7"):
            start(config, root, action=action)


def test_every_pixel_of_a_large_photograph_is_scored():
    count = 2**24 + 2**20
    label = torch.zeros(count, dtype=torch.uint8)
    label[:10] = 255
    predicted = torch.zeros_like(label)
    predicted[-1000:] = 1
    both, either, *_ = IoUMetric.intersect_and_union(predicted, label, 2, 255)
    assert (both.tolist(), either.tolist()) == ([count - 1010, 0], [count - 10, 1000])


PATTERN = np.asarray(
    Image.fromarray(np.random.default_rng(0).integers(60, 200, (7, 11, 3), dtype=np.uint8)).resize((67, 41))
)


@pytest.mark.parametrize("backend", ["cv2", "pillow"])
@pytest.mark.parametrize("keep_ratio", [False, True])
def test_a_deep_picture_is_changed_as_an_ordinary_one_and_not_rounded(tmp_path, backend, keep_ratio):
    load = LoadImageFromFile(imdecode_backend="lisa", pixel_range=(0, 4080))
    steps = Compose(
        [load, Resize(scale=(90, 50), keep_ratio=keep_ratio, backend=backend), PhotoMetricDistortion()]
    )
    paths = (
        write_png(tmp_path / "a.png", PATTERN, 8),
        write_png(tmp_path / "b.png", PATTERN * np.uint16(16) + 3),
    )
    np.testing.assert_allclose(load({"img_path": paths[1]})["img"], PATTERN[..., ::-1] + 3 / 16, atol=1e-4)
    for seed in range(10):
        results = []
        for path in paths:
            np.random.seed(seed)
            results.append(steps({"img_path": path})["img"])
        plain, deep = results
        assert np.abs(deep - plain).mean() < 2.5 and len(np.unique(deep)) > 1000


def test_damaged_exif_is_passed_over_as_in_every_command(tmp_path):
    assert upright_size(write_png(tmp_path / "a.png", PATTERN, 8, eXIf=b"not EXIF at all")) == (67, 41)


def test_mmcvs_own_loader_keeps_sixteen_bits(tmp_path):
    values = np.arange(0, 65536, 16, dtype=np.uint16).reshape(64, 64)
    Image.fromarray(values).save(tmp_path / "a.png")
    loaded = LoadImageFromFile()({"img_path": str(tmp_path / "a.png")})["img"]
    np.testing.assert_allclose(loaded[..., 0], values / 257, atol=1e-3)
