import numpy as np
import pytest

import nnkiln
from nnkiln.datasets import open_samples, read_truth

INPUTS = [nnkiln.TensorInfo("x", (1, 2), np.dtype("float32"))]


@pytest.fixture
def folder(tmp_path):
    def make(*names):
        for name in names:
            path = tmp_path / "set" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, np.zeros(2))
        return open_samples(tmp_path / "set", INPUTS)

    return make


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["10/a", "2/a", "2/more/b"], [2, 2, 10]),
        (["cat/a", "Dog/a", "ant/a"], [1, 2, 0]),
        (["val/cat/a", "val/dog/a"], [0, 1]),
        (["7/a"], [7]),
    ],
)
def test_sub_folders(folder, tmp_path, names, classes):
    assert read_truth(tmp_path / "set", folder(*names)) == classes


def test_a_class_without_samples_keeps_its_number(folder, tmp_path):
    samples = folder("ant/a", "cat/a")
    (tmp_path / "set/bee").mkdir()
    assert read_truth(None, samples) == [0, 2]
    assert read_truth(None, samples, {4: "Cat", 9: "ant"}) == [9, 4]


TEXTS = [
    "2\n0\n1",
    "label\n2\n0\n1\n\n",
    "2,0,1\n",
    "2.000e+00\n0.0\n1\n",
    'pear\napple\n"blood orange"\n',
    "class\npear\napple\nfig\n",
    ",label\n0,2\n1,0\n2,1\n",
    "b.npy,0\na.npy,2\nc.npy,1\nz.npy,5\n",
    "file;class\nA.NPY;2\nb.npy;0\nc.npy;1\n;\n",
    "sep=;\nfile;class\na.npy;2,0\nb.npy;0,0\nc.npy;1,0\n",
    'file,class\n"C:\\my, data\\a.npy",pear\n./b.npy,apple\nset/c.npy,fig\n',
    "id\tclass\na\t2\nb\t0\nc\t1\n",
    "class,file\n2,a.npy\n0,b.npy\n1,c.npy\n",
    "a.npy 2\nb.npy 0\nc.npy 1\n",
    ",file,label\n0,a.npy,2\n1,b.npy,0\n2,c.npy,1\n",
]


@pytest.mark.parametrize("text", TEXTS)
def test_text_as_people_save_it(folder, tmp_path, text):
    samples = folder("a", "b", "c")
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        (tmp_path / "truth.csv").write_text(text, encoding, newline=newline)
        assert read_truth(tmp_path / "truth.csv", samples) == [2, 0, 1]


def test_row_numbers_are_not_taken_for_files(folder, tmp_path):
    (tmp_path / "truth.csv").write_text("label,file\n1,0\n2,1\n0,2\n")
    assert read_truth(tmp_path / "truth.csv", folder("0", "1", "2")) == [1, 2, 0]


@pytest.mark.parametrize("array", [[2, 0, 1], [[2.0], [0], [1]], np.eye(4)[[2, 0, 1]]])
def test_arrays(tmp_path, array):
    samples = open_samples(iter(np.zeros((3, 2))), INPUTS)
    np.save(tmp_path / "y.npy", array)
    assert read_truth(tmp_path / "y.npy", samples) == read_truth(array, samples) == [2, 0, 1]


def test_one_archive_for_samples_and_classes(tmp_path):
    np.savez(tmp_path / "set.npz", images=np.zeros((3, 2)), digits=[2, 0, 1])
    assert read_truth(tmp_path / "set.npz", open_samples(tmp_path / "set.npz", INPUTS)) == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2\n0\n", "2 rows for 3 samples"),
        ("2\n0\n1\n1\n", "4 rows for 3 samples"),
        ("label\n0\n1\n", "'label' is not a number"),
        ("2\n-1\n1\n", "-1 is not the number of a class"),
        ("2\n0.5\n1\n", "0.5 is not the number of a class"),
        ("a.npy,2\nb.npy,0\n", "no class for c.npy"),
        ("a.npy,2\nb.npy,\nc.npy,1\n", "empty"),
        ("a.npy,2\nb.npy,0\nc.npy,1\na.npy,3\n", "the classes 2, 3 for a.npy"),
        ("x.npy,2\ny.npy,0\nz.npy,1\n", "no column names the samples' files"),
        ("\n", "holds no classes"),
    ],
)
def test_text_that_does_not_fit(folder, tmp_path, text, cause):
    (tmp_path / "truth.csv").write_text(text)
    with pytest.raises(nnkiln.InputError, match=f"truth.csv: .*{cause}"):
        read_truth(tmp_path / "truth.csv", folder("a", "b", "c"))


def test_a_sample_outside_the_sub_folders_has_no_class(folder):
    with pytest.raises(nnkiln.InputError, match=r"b\.npy is in no sub-folder"):
        read_truth(None, folder("cat/a", "b"))
