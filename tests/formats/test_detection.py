"""Files that are no model are named for what they are."""

import gzip
import io
import pickle
import zipfile

import numpy as np
import pytest
from PIL import Image

import nnkiln
from support.outside import shared
from support.tflite_models import Tensor, one_operator


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def picture(kind):
    return written(lambda file: Image.new("RGB", (4, 4)).save(file, kind))


def write_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.tflite", "")


OTHER_FILES = [
    (b"", "empty"),
    (b"\x1c\0\0\0TF", "too short"),
    *((picture(kind), "a picture") for kind in ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF")),
    (written(write_zip), "a zip archive"),
    (gzip.compress(b"model", mtime=0), "an archive"),
    (written(lambda file: np.save(file, np.zeros(3))), "a NumPy array"),
    (pickle.dumps({"weights": 1}), "a Python pickle"),
    (b"\r\n<!DOCTYPE HTML>\r\n<html>", "a web page"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "a Git LFS pointer"),
    (b"\x14\0\0\0ORTM\0\0", "in ONNX Runtime's own format"),
    (b"404: Not Found", "text"),
    (bytes(100), "of an unknown kind"),
]


@pytest.mark.parametrize(("data", "kind"), OTHER_FILES, ids=[kind for _, kind in OTHER_FILES])
def test_other_files(data, kind):
    with pytest.raises(nnkiln.FormatError, match=f"^<bytes>: the file is {kind}"):
        nnkiln.load(data)


def test_real_sound_recordings():
    paths = list(shared("models").glob("inputs/*.wav"))
    assert paths
    for path in paths:
        with pytest.raises(nnkiln.FormatError, match="a sound recording"):
            nnkiln.load(path)


def test_the_content_counts_and_not_the_name(tmp_path):
    path = tmp_path / "MODEL.ONNX"
    path.write_bytes(one_operator("RELU", [Tensor("float32", (2,))], Tensor("float32", (2,))))
    model = nnkiln.load(path)
    assert (model.name, model.format) == ("MODEL.ONNX", "tflite")
