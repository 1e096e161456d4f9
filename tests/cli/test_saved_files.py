"""Files as people save, name and download them."""

import io
import pickle
import struct
import wave
import zipfile
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper
from PIL import ExifTags, Image

import nnkiln
from nnkiln.cli.labels import read_labels
from nnkiln.datasets import open_samples, read_truth
from support import onnx_models

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
PLACEHOLDERS = [
    (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 24\n",
        "a Git LFS pointer",
    ),
    (b"\n\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "a web page"),
    (b'<?xml version="1.0"?>\n<!-- 404 -->\n<html lang="fr">\xc3\xa9</html>', "a web page"),
]


def png(pixels, depth, colour_type, **chunks):
    """From the specification, since Pillow writes few of these."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    row = np.array(pixels, f">u{depth // 8}").tobytes()
    header = struct.pack(">IIBBBBB", len(pixels), 2, depth, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress((b"\0" + row) * 2), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(k.encode(), v) for k, v in parts.items())


@pytest.mark.parametrize(
    "content",
    [
        png([[51, 255], [9, 0]], 8, 4),
        png([[51, 51, 51, 255], [9, 8, 7, 0]], 8, 6),
        png([[51] * 3, [9, 8, 7]], 8, 2, tRNS=struct.pack(">3H", 9, 8, 7)),
        png([0, 1], 8, 3, PLTE=bytes([51, 51, 51, 9, 8, 7]), tRNS=b"\xff\0"),
        png([13107, 65535], 16, 0),
        png([13107, 900], 16, 0, tRNS=struct.pack(">H", 900)),
        png([[13107] * 3, [65535] * 3], 16, 2),
        png([[13107, 65535], [900, 0]], 16, 4),
        png([[13107] * 3 + [65535], [900] * 3 + [0]], 16, 6),
    ],
    ids=range(9),
)
def test_png_of_every_type_shows_grey_beside_white(feed, content):
    Path("x.png").write_bytes(content)
    assert_allclose(feed(("float32", [2, 2, 3]), "x.png").fed[0], [[0.2] * 3, [1] * 3], 1e-6)


# By Exif's orientation, how the upright picture is stored.
STORED = {
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("orientation", STORED)
def test_jpeg_in_every_orientation(feed, orientation):
    upright = np.zeros((32, 48, 3), np.uint8)
    upright[:16, :16] = (200, 30, 90)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(STORED[orientation](upright)).convert(["RGB", "CMYK"][orientation % 2])
    stored.save("x.JFIF", "JPEG", exif=exif, quality=100, subsampling=0)
    assert_allclose(feed(("uint8", [32, 48, 3]), "x.JFIF").fed.astype(int), upright, atol=2)


def test_stereo_in_24_bits_keeps_its_lowest_bits(feed):
    frames = [(1, 3), (-(2**23), 0), (2**23 - 1, 2**23 - 1)]
    with wave.open("x.WAV", "wb") as file:
        file.setparams((2, 3, 8000, 0, "NONE", ""))
        file.writeframes(b"".join(x.to_bytes(3, "little", signed=True) for f in frames for x in f))
    assert_array_equal(feed(("float32", [3]), "x.WAV").fed, np.mean(frames, 1) / 2**23)


def test_float_samples_beyond_full_scale_are_kept_and_said(feed):
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, 8000, 32000, 4, 32)
    body = b"WAVE" + form + struct.pack("<4sI2f", b"data", 8, 0.25, -300)
    Path("x.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    outcome = feed(("float32", [2]), "x.wav")
    assert outcome.fed.tolist() == [0.25, -300]
    assert "reach 300" in outcome.err


@pytest.mark.parametrize("content", ['1,"3,000"', "1;3.000", "1\t3,000"])
def test_digits_that_may_be_grouped_are_not_guessed(feed, content):
    Path("x.csv").write_text(content)
    assert "could be 3000 or a fraction" in feed(("float32", [2]), "x.csv").refusal()


@pytest.mark.parametrize("content", ["1,3.125", "1;3,1250", "1,000;3,125", "1.0;3.125"])
def test_three_decimals_are_read_where_they_are_plain(feed, content):
    Path("x.csv").write_text(content)
    assert feed(("float32", [2]), "x.csv").fed.tolist() == [1, 3.125]


@pytest.mark.parametrize(
    "content",
    [
        'index,mid,display_name\n0,/m/1,ant\n1,/m/2,"big, red"\n2,/m/3,sea lion',
        'name;id;state\nsea lion;2;checked\nant;0;checked\n"big,\nred";1;',
        'ant,0\n"big, red",1\nsea lion,2',
        "0.0\tant\n1.0\tbig, red\n2.0\tsea lion",
        "ant\nbig, red\nsea\N{NO-BREAK SPACE}lion",
    ],
)
def test_labels_in_a_table(tmp_path, content):
    (tmp_path / "names.csv").write_text(content, encoding="utf-8")
    assert read_labels(tmp_path / "names.csv").names == {0: "ant", 1: "big, red", 2: "sea lion"}


def test_true_classes_are_found_by_their_heading_and_however_accents_are_composed(
    tmp_path, echo_model
):
    (tmp_path / "set").mkdir()
    np.save(tmp_path / "set" / "e\u0301te\u0301.npy", VALUES)
    table = "file,label,state\nété.npy,cafe\u0301,checked\n"
    (tmp_path / "truth.csv").write_text(table, encoding="utf-8")
    inputs = nnkiln.load(echo_model(("x", "float32", [2, 3]))).inputs
    samples = open_samples(tmp_path / "set", inputs)
    assert read_truth(tmp_path / "truth.csv", samples, {0: "thé", 1: "café"}) == [1]


def save_with_external_data(path, location):
    nodes = [helper.make_node("Add", ["x", "w"], ["y"])]
    built = onnx_models.model(nodes, {"x": VALUES}, ["y"], {"w": VALUES})
    onnx.save(
        built, path, "protobuf", save_as_external_data=True, location=location, size_threshold=0
    )


def test_capitals_spaces_and_accents_in_every_path(cli):
    folder = Path("Mes modèles 日本")
    folder.mkdir()
    source, converted = folder / "Été 1.ONNX", folder / "Été 2.TFLITE"
    save_with_external_data(source, "poids à part.BIN")
    with (folder / "entrée 1.NPY").open("wb") as file:
        np.save(file, np.asfortranarray(VALUES.astype(">f8")))
    assert cli("convert", source, converted).status == 0
    for model, output in ((source, folder / "résultat 1.NPZ"), (converted, folder / "ü 2.NPZ")):
        assert cli("run", model, folder / "entrée 1.NPY", "-o", output).status == 0
        with np.load(output) as archive:
            assert_array_equal(archive["y"], 2 * VALUES)


@pytest.mark.parametrize(("content", "kind"), PLACEHOLDERS)
def test_what_a_download_left_instead_is_named(cli, echo_model, content, kind):
    model = echo_model(("x", "uint8", [len(content)]))
    for name in ("x.png", "x.wav", "x.npy", "x.npz", "x.csv", "x.bin"):
        Path(name).write_bytes(content)
        assert f"{name}: the file is {kind}" in cli("run", model, name).refusal()
    assert f"x.bin: the file is {kind}" in cli("inspect", "x.bin").refusal()
    assert f"x.csv: the file is {kind}" in cli("run", model, "--labels", "x.csv").refusal()
    with pytest.raises(nnkiln.FormatError, match=kind):
        open_samples("x.npy", nnkiln.load(model).inputs)

    save_with_external_data(Path("sum.onnx"), "weights")
    Path("weights").write_bytes(content)  # long enough to pass for them
    assert f"'weights' with its data is {kind}" in cli("inspect", "sum.onnx").refusal()


class Telltale:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_no_file_is_unpickled(cli, echo_model):
    objects = np.array([Telltale()])
    np.save("objects.npy", objects)
    np.savez("objects.npz", x=objects)
    Path("model.pkl").write_bytes(pickle.dumps(Telltale()))
    Path("pickle.npy").write_bytes(pickle.dumps(Telltale()))
    with zipfile.ZipFile(torch := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Telltale()))
    Path("model.pt").write_bytes(torch.getvalue())
    model = echo_model(("x", "float32", [1]))

    assert "a Python pickle" in cli("run", "model.pkl").refusal()
    assert "a PyTorch model" in cli("run", "model.pt").refusal()
    causes = {"objects.npy": "never unpickled", "objects.npz": "never unpickled"}
    for name, cause in (causes | {"pickle.npy": "not a NumPy"}).items():
        assert cause in cli("run", model, name).refusal()
        assert cause in cli("quantize", model, name, "-o", "small.tflite").refusal()
    assert "must end in" in cli("run", model, "model.pt").refusal()
    assert not Path("unpickled").exists()
