import io
import logging
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
from PIL import Image

import nnkiln
from nnkiln import TensorInfo
from nnkiln.datasets import load_samples, open_samples, stacks

FLOAT, INT8 = np.dtype("float32"), np.dtype("int8")
PICTURE = [TensorInfo("x", (1, 4, 4, 3), FLOAT)]
GRID = [TensorInfo("x", (1, 2, 3), FLOAT)]
PAIR = [TensorInfo("a", (1, 2), FLOAT), TensorInfo("b", (1, 3), FLOAT)]
DATA = np.arange(42, dtype=FLOAT).reshape(7, 2, 3)
A, B = DATA[:, :, 0], DATA[:, 1]


def gathered(samples, position=0):
    return np.concatenate([sample.arrays[position] for sample in samples])


def picture(path, shade=0, side=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (side, side), (shade,) * 3).save(path)


def test_a_folder_as_people_keep_it(tmp_path):
    names = ["2.png", "10.PNG", "a/1.bmp", "B/deep/img9.png", "B/deep/img10.Tif"]
    for shade, name in enumerate(names):
        picture(tmp_path / name, shade, side=5 + shade)
    for name in (".hidden.png", "Thumbs.db", "__MACOSX/2.png", ".git/a", "README", "labels.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("0")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    notes = []
    samples = open_samples(load_samples(tmp_path, range=(0, 255), notes=notes.append), PICTURE)
    assert ([sample.name for sample in samples], samples.count) == (names, 5)
    np.testing.assert_allclose(gathered(samples).mean((1, 2, 3)), range(5), atol=1e-5)
    assert notes == [
        f"{tmp_path}: 2 files not taken for samples: labels.txt, README",
        "2.png: 5x5 image stretched bilinearly to 4x4, RGB, NHWC",
        "2.png: pixels scaled to 0..255",
    ]


def test_annotations_beside_the_samples_are_no_samples(tmp_path):
    picture(tmp_path / "pictures/0.png")
    (tmp_path / "pictures/0.txt").write_text("0 0.5 0.5 1 1")
    assert [sample.name for sample in open_samples(tmp_path / "pictures", PICTURE)] == ["0.png"]
    (tmp_path / "arrays").mkdir()
    np.save(tmp_path / "arrays/0.npy", DATA[0])
    np.save(tmp_path / "arrays/test_labels.npy", [3])
    np.testing.assert_array_equal(gathered(open_samples(tmp_path / "arrays", GRID)), DATA[:1])


def test_each_sample_rate_is_noted_once_in_the_log(tmp_path, caplog, capsys):
    for index, rate in enumerate((8000, 8000, 16000)):
        soundfile.write(tmp_path / f"{index}.wav", np.full(8 + index, 0.5), rate)
    with caplog.at_level(logging.INFO, "nnkiln"):
        assert (gathered(open_samples(tmp_path, [TensorInfo("x", (1, 8), FLOAT)])) == 0.5).all()
    assert [line[:5] for line in caplog.messages if "Hz" in line] == ["0.wav", "2.wav"]
    assert capsys.readouterr() == ("", "")


def test_a_folder_of_archives_serves_several_inputs(tmp_path):
    for index in range(7):
        np.savez(tmp_path / f"{index}.npz", b=B[index], a=A[index])
    np.testing.assert_array_equal(gathered(open_samples(tmp_path, PAIR), 1), B)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "u1"])
@pytest.mark.parametrize("shape", [(7, 2, 3), (7, 1, 2, 3), (7, 6)])
def test_numpy_files(tmp_path, monkeypatch, save, order, dtype, shape):
    monkeypatch.setattr(stacks, "_GATHERED_BYTES", 80)
    monkeypatch.setattr(stacks, "_READ_BYTES", 120)
    save(tmp_path / "data", np.asarray(DATA.reshape(shape), dtype, order=order))
    samples = open_samples(next(tmp_path.iterdir()), GRID)
    assert samples.count == 7
    for _ in range(2):
        np.testing.assert_array_equal(gathered(samples), DATA, strict=True)


@pytest.mark.parametrize("save", [np.save, np.savez_compressed, None])
def test_memory_does_not_grow_with_the_samples(tmp_path, save):
    def peak(count):
        source = (np.ones(4096, FLOAT) for _ in range(count))
        if save:
            source = tmp_path / ("x.npy" if save is np.save else "x.npz")
            save(source, np.random.default_rng(0).integers(0, 256, (count, 4096), np.uint8))
        tracemalloc.start()
        samples = open_samples(source, [TensorInfo("x", (1, 4096), FLOAT)])
        assert sum(1 for _ in samples) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    few = peak(50)
    assert peak(500) < few + 500_000  # of 2 MB or more in all


def test_arrays_are_found_by_name_order_or_shape(tmp_path):
    np.savez(tmp_path / "named.npz", y=np.arange(7), b=B, a=A)
    np.savez(tmp_path / "ordered.npz", A, B)
    for source in (tmp_path / "named.npz", tmp_path / "ordered.npz", {"b": B, "a": A}):
        samples = open_samples(source, PAIR)
        np.testing.assert_array_equal(gathered(samples, 0), A)
        np.testing.assert_array_equal(gathered(samples, 1), B)
    only_input = [TensorInfo("x", (1, 3), FLOAT)]
    np.testing.assert_array_equal(gathered(open_samples(tmp_path / "named.npz", only_input)), B)


def test_rows_are_grouped_into_a_fixed_batch():
    notes = []
    samples = open_samples(DATA, [TensorInfo("x", (3, 2, 3), FLOAT)], notes=notes.append)
    assert samples.count == 2
    np.testing.assert_array_equal(gathered(samples), DATA[:6])
    assert "left out the last 1 row" in notes[0]


def test_a_file_may_hold_one_sample(tmp_path):
    np.save(tmp_path / "one.npy", DATA[0])
    np.savetxt(tmp_path / "one.csv", DATA[0], delimiter=",")
    for name in ("one.npy", "one.csv"):
        np.testing.assert_array_equal(gathered(open_samples(tmp_path / name, GRID)), DATA[:1])


ITEMS = {
    "array": lambda x: x,
    "list": lambda x: [x[None]],
    "tuple": lambda x: (x.astype(np.float64),),
    "dict": lambda x: {"x": x},
    "signature": lambda x: ("serving_default", {"x": x}),
    "numbers": lambda x: x.tolist(),
}


@pytest.mark.parametrize("item", ITEMS)
@pytest.mark.parametrize("holder", [list, iter, lambda items: lambda: items])
def test_iterables_can_be_read_again_and_side_by_side(item, holder):
    samples = open_samples(holder(map(ITEMS[item], DATA)), GRID)
    assert all(a.name == b.name for a, b in zip(samples, samples, strict=True))
    np.testing.assert_array_equal(gathered(samples), DATA, strict=True)
    assert samples.count == 7


def test_a_generator_may_be_random_reuse_its_buffer_and_yield_paths(tmp_path):
    np.save(tmp_path / "b.npy", B[0])

    def representative_dataset():
        rng, buffer = np.random.default_rng(), np.zeros(2)
        for _ in range(3):
            yield {"b": tmp_path / "b.npy", "a": rng.random(out=buffer)}

    data = load_samples(representative_dataset)
    first, second = open_samples(data, PAIR), open_samples(data, PAIR)
    assert len(np.unique(gathered(first))) == 6
    np.testing.assert_array_equal(gathered(first), gathered(second))
    np.testing.assert_array_equal(gathered(first, 1), B[[0, 0, 0]])


def test_a_generator_that_failed_does_not_seem_shorter():
    samples = open_samples((DATA[index] for index in (0, 99)), GRID)
    for _ in range(2):
        with pytest.raises(IndexError):
            list(samples)


def test_another_model_gets_the_same_real_values(tmp_path):
    picture(tmp_path / "a.png", 51)
    stored = [TensorInfo("y", (1, 3, 4, 4), INT8, 0.01, 5)]
    quantised = open_samples(tmp_path, PICTURE).for_inputs(stored)
    np.testing.assert_array_equal(gathered(quantised), np.full((1, 3, 4, 4), 25, INT8), strict=True)
    np.testing.assert_allclose(gathered(quantised.for_inputs(PICTURE)), 0.2, rtol=1e-6)
    assert open_samples(quantised, stored) is quantised


def test_another_model_may_order_inputs_and_axes_otherwise():
    swapped = open_samples({"a": A, "b": B}, PAIR).for_inputs(PAIR[::-1])
    np.testing.assert_array_equal(gathered(swapped), B)
    cube, inputs = np.arange(8).reshape(1, 2, 2, 2), [TensorInfo("x", (1, 2, 2, 2), FLOAT)]
    turned = open_samples([cube], inputs).for_inputs(inputs, channels_last=True)
    np.testing.assert_array_equal(gathered(turned), np.moveaxis(cube, 1, 3))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_bar_is_only_for_a_terminal(monkeypatch, capsys, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    assert len(list(open_samples(DATA, GRID, progress=True).passing("[red]reading"))) == 7
    assert ("[red]reading" in stream.getvalue()) == bool(stream.getvalue()) == is_terminal
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("absent", "absent: no such file"),
        ("empty", "empty holds no samples"),
        ("pictures", r"pictures/cat/2\.jpg: the file is a web page"),
        ("none.npy", "holds no samples"),
        ("objects.npy", "never unpickled"),
        ("short.npy", "short.npy: a damaged"),
        ("flipped.npz", "flipped.npz: a damaged"),
        ("text.npy", "a web page"),
        ("wrong.npy", r"does not fit input 'x'.*\[7,2,3\]"),
        ([], "no samples"),
        (iter(()), "no samples"),
        (7, "not int"),
        ([np.zeros((4, 4, 3)), np.zeros(5)], "sample 1 does not fit"),
        ([None], "sample 0 is a NoneType"),
        ([(np.zeros((4, 4, 3)), 3)], "sample 0 has 2 parts"),
        ([{"y": 1, "z": 2}], "nothing for input 'x'"),
        (["absent.png"], "absent.png: No such file"),
    ],
)
def test_bad_sources_are_named(tmp_path, monkeypatch, source, cause):
    monkeypatch.chdir(tmp_path)
    good = np.zeros((3, 4, 4, 3), FLOAT)
    (tmp_path / "empty").mkdir()
    picture(tmp_path / "pictures/cat/1.jpg")
    for name in ("pictures/cat/2.jpg", "text.npy"):
        (tmp_path / name).write_text("<html>")
    arrays = {"none": good[:0], "objects": good.astype(object), "short": good, "wrong": DATA}
    for name, array in arrays.items():
        np.save(name, array)
    (tmp_path / "short.npy").write_bytes((tmp_path / "short.npy").read_bytes()[:-1])
    np.savez("flipped", good)
    damaged = bytearray((tmp_path / "flipped.npz").read_bytes())
    damaged[400] ^= 1
    (tmp_path / "flipped.npz").write_bytes(damaged)
    with pytest.raises(nnkiln.Error, match=cause):
        list(open_samples(source, PICTURE))


def test_inputs_must_have_as_many_samples():
    with pytest.raises(nnkiln.InputError, match="7 for 'a', 6 for 'b'"):
        open_samples({"a": A, "b": B[:6]}, PAIR)


@pytest.mark.parametrize(
    "options", [{"range": (1, 1)}, {"range": 3}, {"std": 0}, {"mean": "a"}, {"mean": 0.5}]
)
def test_a_preparation_that_cannot_be_honoured_is_refused(options):
    with pytest.raises(nnkiln.OptionError):
        list(open_samples(load_samples(DATA, **options), GRID))
