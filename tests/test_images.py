import io

import numpy as np
import pytest
from PIL import Image
from support import ROOT

import covey
from covey import data
from covey.data import images


def encoded(image, format="PNG", **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def levels(values, dtype):
    return Image.fromarray(np.array([values], dtype))


def shown(content):
    return images.decode([content], images.common_mode([content]), None, str)[0].numpy()


def folders(root, files):
    for name, image in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name)
    return root


def pixels(source, client):
    return next(source.batches(client, 1000))["image"]


def tiff(values, dtype):
    """Pillow writes only some integer types, so the tags of one of its files are set by hand."""
    array = np.array([values], dtype)
    content = encoded(Image.fromarray(array.view("i4" if array.itemsize == 4 else "u2")), "TIFF", tiffinfo={339: 2})
    signed = b"\x53\x01\x03\0\x01\0\0\0\x02\0"
    assert content.count(signed) == 1
    return content if array.dtype.kind == "i" else content.replace(signed, signed[:-2] + b"\x01\0")


DEEP = {
    "png": encoded(levels([9000, 50000], "u2")),
    "pgm": b"P5 2 1 1000 " + np.array([137, 763], ">u2").tobytes(),
    "big-endian tiff": encoded(levels([9000, 50000], ">u2"), "TIFF"),
    "white is zero": encoded(levels([65535 - 9000, 65535 - 50000], "u2"), "TIFF", tiffinfo={262: 0}),
    "signed": tiff([4500, 25000], "i2"),
    "16 bits in 32": tiff([9000, 50000], "i4"),
    "32 bits": tiff([9000 << 16, 50000 << 16], "u4"),
    "signed 32 bits": tiff([9000 << 15, 50000 << 15], "i4"),
    "float": encoded(levels([0.137, 0.763], "f4"), "TIFF"),
}


@pytest.mark.parametrize("content", DEEP.values(), ids=DEEP)
def test_deep_grey_is_scaled_by_its_depth(content):
    assert shown(content)[0] == pytest.approx([0.137, 0.763], abs=5e-4)


@pytest.mark.parametrize("image", [levels([0, 255], "f4"), levels([np.nan, 1], "f4"), levels([-1000, 40], "i4")])
def test_levels_without_an_agreed_brightness_are_refused(image):
    with pytest.raises(covey.DataError, match=r"its levels run from .* should be from 0, black"):
        shown(encoded(image, "TIFF"))


def test_modes_are_shown_on_white():
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([200, 0, 0, 0, 0, 0])
    assert shown(encoded(palette)).tolist() == [[[200, 0, 0], [0, 0, 0]]]
    assert shown(encoded(palette, "GIF", transparency=1)).tolist() == [[[200, 0, 0], [255, 255, 255]]]
    assert shown(encoded(Image.new("RGBA", (1, 1), (255, 0, 0, 51)))).tolist() == [[[255, 204, 204]]]
    assert shown(encoded(Image.new("LA", (1, 1), (0, 51)))).tolist() == [[204]]
    assert shown(encoded(levels([0, 5], "u2"), transparency=5)).tolist() == [[0, 1]]
    assert shown(encoded(levels([True, False], bool))).tolist() == [[255, 0]]
    assert shown(encoded(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "JPEG"))[0, 0] == pytest.approx([0, 255, 255], 0, 2)


@pytest.mark.parametrize(("format", "dtype"), [("PNG", "u1"), ("PNG", "u2"), ("TIFF", "u1"), ("TIFF", "u2")])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_upright(orientation, format, dtype):
    upright, exif = np.array([[1, 0, 0], [1, 1, 0]]), Image.Exif()
    exif[274], turned = orientation, upright.T if orientation > 4 else upright
    stored = np.flip(turned, {2: 1, 3: (0, 1), 4: 0, 6: 0, 7: (0, 1), 8: 1}.get(orientation, ()))
    content = encoded(Image.fromarray((stored * 255).astype(dtype)), format, exif=exif)
    assert (shown(content) > 0).tolist() == upright.tolist()


def test_one_late_colour_image_makes_all_splits_colour(tmp_path):
    files = {f"train/a/{number:03}.png": Image.new("L", (2, 2), 88) for number in range(300)}
    files |= {"train/b/0.png": Image.new("I;16", (2, 2), 9000), "test/a/0.png": Image.new("L", (2, 2))}
    root = folders(tmp_path / "sites", files | {"test/a/1.png": Image.new("RGB", (2, 2), "red")})
    assert pixels(data.open(root, "train"), "a")[0, 0, 0].tolist() == [88, 88, 88]
    assert pixels(data.open(root, "train"), "b")[0, 0, 0].tolist() == [35, 35, 35]
    assert pixels(data.open(root, "test"), "a")[1, 0, 0].tolist() == [255, 0, 0]


def test_deep_grey_keeps_its_precision_beside_8_bits(tmp_path):
    files = {"a/x/0.png": Image.new("L", (2, 2), 51), "a/y/1.png": Image.new("I;16", (4, 4), 50000)}
    source = data.open(folders(tmp_path / "sites", files), image_size=(2, 2))
    assert source.columns["image"].startswith("float32[height, width]")
    inputs, _ = next(data.Supervised(label="label").fit(source)(source).batches("a", 2))
    assert inputs[:, 0, 0, 0].tolist() == pytest.approx([0.2, 50000 / 65535])


def test_a_written_store_settles_its_channels_from_all_images(tmp_path):
    grey, cyan = Image.new("F", (1, 1), 0.2), Image.new("CMYK", (1, 1), (255, 0, 0, 0))
    store = data.write(tmp_path / "store", {"a": {"image": [grey] * 40}, "b": {"image": [cyan]}})
    assert (pixels(store, "a")[0].tolist(), pixels(store, "b")[0].tolist()) == ([[[51] * 3]], [[[0, 255, 255]]])


def test_colour_is_never_dropped():
    grey, red = (encoded(Image.new("RGB", (1, 1), colour)) for colour in ("#585858", "red"))
    assert images.decode([grey], "L", None, str).tolist() == [[[88]]]
    with pytest.raises(covey.DataError, match=r"^1: .*in colour, and the first images are grey"):
        images.decode([grey, red], "L", None, str)


def test_a_stored_store_of_format_2_has_the_channels_of_all_its_images():
    store = data.open(ROOT / "tests/formats/store-2")
    assert (pixels(store, "a")[0].tolist(), pixels(store, "b")[0].tolist()) == ([[[88] * 3]], [[[255, 0, 0]]])


def test_folders_that_are_classes_make_one_client_in_each_split(tmp_path):
    for split, name, shade in (("train", "cat", 10), ("train", "dog", 20), ("train", "dog", 30), ("test", "dog", 40)):
        (tmp_path / split / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), shade).save(tmp_path / split / name / f"{shade}.png")
    for split, expected in (("train", [(10, 0), (20, 1), (30, 1)]), ("test", [(40, 1)])):
        opened = data.open(tmp_path, split, folders="classes")
        [batch] = opened.batches("all", 9, shuffle=False)
        assert [*zip(batch["image"].flatten().tolist(), batch["label"].tolist(), strict=True)] == expected
    assert list(data.open(tmp_path, "train").client_ids) == ["cat", "dog"]
    (tmp_path / "test/dog/old").mkdir()
    Image.new("L", (1, 1)).save(tmp_path / "test/dog/old/0.png")
    with pytest.raises(covey.DataError, match="should all lie in <class>/"):
        data.open(tmp_path, "train", folders="classes")
