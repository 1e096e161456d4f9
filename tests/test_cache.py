"""The disk cache: what it spares, what it depends on, and what may go wrong with it."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import nnkiln
from nnkiln import files, pipeline
from nnkiln.cache import folder, keys, model_file
from nnkiln.layers import custom
from nnkiln.layers.table import LAYER_OPS
from support import onnx_models
from support.forking import forked, in_child, limit_files, status_of
from support.tflite_models import Operator, Signature, Subgraph, Tensor, const, model

X = np.float32([1, -2, 3, 4])
WEIGHTS = np.arange(16, dtype=np.float32).reshape(4, 4)
NOBODY = 65534
SCRIPT = """
import sys, numpy as np, nnkiln
print(nnkiln.compile(sys.argv[1])(np.float32([1, -2, 3, 4])).tolist())
print(*sys.modules)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("nnkiln.started.IMPORTED_AT", np.inf)  # Someone may be editing the source.
    return tmp_path / "cache"


@pytest.fixture
def work(monkeypatch):
    """The steps that were not spared."""
    steps = []

    def noting(step, function):
        return lambda *args: steps.append(step) or function(*args)

    monkeypatch.setattr(files, "read", noting("parse", files.read))
    monkeypatch.setitem(pipeline.TARGETS, "native", noting("compile", pipeline.TARGETS["native"]))
    return steps


def product(weights=WEIGHTS, shape=(4,)):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    built = onnx_models.model(nodes, {"x": X}, ["y"], {"w": weights})
    return onnx_models.with_shapes(built, x=list(shape), y=None)


def saved(path, built, **options):
    onnx.save(built, path, **options)
    return path


@pytest.fixture
def path(tmp_path):
    return saved(tmp_path / "product.onnx", product())


def assert_multiplies(run, weights=WEIGHTS, x=X):
    np.testing.assert_array_equal(run(x), x @ weights, strict=True)


def start(path):
    command = [sys.executable, "-c", SCRIPT, path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def modules_of(process):
    result, modules = process.communicate()[0].splitlines()
    assert (process.returncode, result) == (0, str((X @ WEIGHTS).tolist()))
    return modules.split()


def test_racing_processes_leave_an_entry_that_spares_the_compiler(path, cache):
    for process in [start(path) for _ in range(2)]:
        modules_of(process)
    assert [file.suffix for file in cache.iterdir()] == [".nnkiln"] * 2
    heavy = {"layers", "formats", "passes", "emitters", "ml_dtypes", "onnx"}
    assert [name for name in modules_of(start(path)) if heavy & {*name.split(".")}] == []


def test_a_second_start_is_like_the_first_and_parses_only_on_demand(path, work):
    first = nnkiln.compile(path)
    work.clear()
    second = nnkiln.compile(path.read_bytes())
    assert_multiplies(second)
    assert second.run({"x": X.tolist()})["y"].tolist() == (X @ WEIGHTS).tolist()
    assert (second.arena_bytes, second.output_shapes) == (first.arena_bytes, ((4,),))
    with pytest.raises(nnkiln.InputError, match=r"<bytes>: input 'x' must be float32\[4\]"):
        second(X[:3])
    assert work == []
    assert second.model.inputs == first.model.inputs
    assert work == ["parse"]


@pytest.mark.parametrize("options", [{"strict": True}, {"rounding": "micro"}, {"cpu": "host"}])
def test_other_options_compile_again(path, work, options):
    for each in ({}, options, {}, options):
        assert_multiplies(nnkiln.compile(path, **each))
    assert work.count("compile") == 2


@pytest.mark.parametrize("options", [{"threads": True}, {"threads": "x"}, {"shapes": {"x": 4j}}])
def test_bad_options_are_refused_as_ever(path, options):
    nnkiln.compile(path, threads=1)
    with pytest.raises(nnkiln.OptionError):
        nnkiln.compile(path, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("numpy.__version__", "2.999"),
        ("llvmlite.__version__", "9"),
        ("nnkiln.cache.keys._source_digest", lambda _: "edited"),
        ("nnkiln.cache.keys.astuple", lambda _: "another processor"),
        ("nnkiln.cache.keys.usable_cores", lambda _: 1000),
    ],
)
def test_another_installation_or_machine_compiles_again(path, work, monkeypatch, name, value):
    nnkiln.compile(path)
    monkeypatch.setattr(keys, "_toolchain", keys._toolchain.__wrapped__)
    monkeypatch.setattr(name, value)
    assert_multiplies(nnkiln.compile(path))
    assert work.count("compile") == 2


def test_every_source_file_counts(tmp_path):
    (tmp_path / "inner").mkdir()
    digests = [keys._source_digest(tmp_path)]
    for text in ("a = 1", "a = 2"):
        (tmp_path / "inner/module.py").write_text(text)
        digests.append(keys._source_digest(tmp_path))
    assert digests[0] is None
    assert len(set(digests)) == 3


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_under_the_same_name_are_noticed(path, work, external):
    options = {"save_as_external_data": external, "location": "data", "size_threshold": 0}
    for weights in (WEIGHTS, -WEIGHTS):
        path.with_name("data").unlink(missing_ok=True)
        saved(path, product(weights), **options)
        for _ in range(2):
            assert_multiplies(nnkiln.compile(path), weights)
    assert work == ["parse", "compile"] * 2
    if external:
        path.with_name("data").unlink()
        with pytest.raises(nnkiln.FormatError, match="not beside the model"):
            nnkiln.compile(path)


def test_shapes_come_from_the_call_and_the_file_may_go(path, work, monkeypatch):
    monkeypatch.setattr(model_file, "_MOST_BYTES_HELD", 0)
    saved(path, product(shape=("n", 4)))
    assert_multiplies(nnkiln.compile(path), x=WEIGHTS)
    work.clear()
    run, stale = nnkiln.compile(path), nnkiln.compile(path)
    assert run.output_shapes == (None,)
    assert_multiplies(run, x=WEIGHTS)
    assert work == []
    with path.open("ab") as file:
        path.unlink()
        assert_multiplies(run, x=WEIGHTS[:3])
        file.write(b"more")
    with pytest.raises(nnkiln.FormatError, match=r"product\.onnx: the file has been written to"):
        stale(WEIGHTS[:3])


def test_the_caller_may_change_its_shapes_after_a_start_from_the_cache(tmp_path, work):
    path, shapes = saved(tmp_path / "open.onnx", product(shape=("n", 4))), {"x": [1, 4]}
    nnkiln.compile(path, shapes=shapes)
    run = nnkiln.compile(path, shapes=shapes)
    assert work.count("compile") == 1
    shapes["x"].append(7)
    shapes["of another model"] = [3]
    assert_multiplies(run, x=np.stack([X, -X]))


def test_signatures_share_their_variables_and_reset(work):
    def variable(value, steps):
        handle = Tensor("resource")
        opening = Operator("VAR_HANDLE", [], [handle], "VarHandle", {"shared_name": "total"})
        return [opening, *steps(handle), Operator("ASSIGN_VARIABLE", [handle, value], [])]

    def updating(op):
        x, old, new = (Tensor("float32", (4,)) for _ in range(3))
        once = Operator("CALL_ONCE", [], [], "CallOnce", {"init_subgraph_index": 2})
        steps = variable(
            new, lambda h: [Operator("READ_VARIABLE", [h], [old]), Operator(op, [old, x], [new])]
        )
        return Subgraph([once, *steps], [x], [new])

    graphs = {"add": updating("ADD"), "scale": updating("MUL")}
    first = Subgraph(variable(const([10] * 4, "float32"), lambda _: []), [], [])
    signatures = {
        key: Signature({"x": graph.inputs[0]}, {"total": graph.outputs[0]}, subgraph=index)
        for index, (key, graph) in enumerate(graphs.items())
    }
    main = graphs["add"]
    data = model(main.operators, main.inputs, main.outputs, [graphs["scale"], first], signatures)
    for _ in range(2):
        work.clear()
        add = nnkiln.compile(data, signature="add")
        assert add(X).tolist() == (10 + X).tolist()
        scale = add.for_signature("scale")
        assert scale.run({"x": X})["total"].tolist() == ((10 + X) * X).tolist()
        scale.reset()
        assert add(X).tolist() == (10 + X).tolist()
    assert work == []


def test_a_failure_keeps_its_message(work):
    nodes = [helper.make_node("Gather", ["w", "i"], ["y"])]
    built = onnx_models.model(nodes, {"i": np.int64([0])}, ["y"], {"w": WEIGHTS})
    messages = []
    for _ in range(2):
        with pytest.raises(nnkiln.ExecutionError) as caught:
            nnkiln.compile(built.SerializeToString())([4])
        messages.append(str(caught.value))
    assert (messages[0], work) == (messages[1], ["parse", "compile"])


def test_a_model_of_several_stages_just_compiles():
    nodes = [helper.make_node("NonZero", ["x"], ["i"]), helper.make_node("Neg", ["i"], ["y"])]
    data = onnx_models.model(nodes, {"x": X}, ["y"]).SerializeToString()
    for _ in range(2):
        assert nnkiln.compile(data)(np.float32([0, 1, 0, 1])).tolist() == [[-1, -3]]


def test_a_custom_operator_is_not_cached(cache, monkeypatch):
    monkeypatch.setattr(custom, "REGISTERED_CODES", set())
    monkeypatch.setitem(LAYER_OPS, "CUSTOM:Mine", None)
    x, y = Tensor("float32", (4,)), Tensor("float32", (4,))
    data = model([Operator("CUSTOM", [x], [y], custom_code="Mine")])
    for op, expected in (("add", X + X), ("mul", X * X)):
        nnkiln.register_custom_op("Mine")(lambda layer, x, op=op: layer.apply(op, x, x))
        assert nnkiln.compile(data)(X).tolist() == expected.tolist()
    assert not cache.exists()


def test_no_damage_to_a_file_goes_unnoticed(cache):
    key = "0" * 64
    folder.write(cache, key, ["description"], [b"code", b"weights"])
    (file,) = cache.iterdir()
    whole = file.read_bytes()
    assert [block.tobytes() for block in folder.read(cache, key)[1]] == [b"code", b"weights"]
    for position in range(len(whole)):
        flipped = bytearray(whole)
        flipped[position] ^= 1 << position % 8
        for damaged in (whole[:position], flipped, bytes(len(whole))):
            file.write_bytes(damaged)
            assert folder.read(cache, key) is None


@pytest.mark.parametrize("harm", ["corrupt", "swapped", "writable", "foreign", "link", "pipe"])
def test_an_entry_that_cannot_be_trusted_is_written_again(path, cache, work, monkeypatch, harm):
    nnkiln.compile(path)
    summary, program = sorted(cache.iterdir(), key=lambda file: file.stat().st_size)
    assert [each.stat().st_mode & 0o077 for each in (cache, summary, program)] == [0, 0, 0]
    with monkeypatch.context() as patch:
        if harm == "corrupt":
            program.write_bytes(program.read_bytes()[:-64] + b"\x7f" * 64)
        elif harm == "swapped":
            program.write_bytes(summary.read_bytes())
        elif harm == "writable":
            program.chmod(0o666)
        elif harm == "link":
            program.symlink_to(program.rename(cache / "elsewhere"))
        elif harm == "pipe":
            program.unlink()
            os.mkfifo(program)
        elif os.geteuid() == 0:
            os.chown(program, NOBODY, NOBODY)
        else:
            patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert_multiplies(nnkiln.compile(path))
    assert_multiplies(nnkiln.compile(path))
    assert work.count("compile") == 2


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_to_is_neither_read_nor_written(path, cache, work, mode):
    nnkiln.compile(path)
    cache.chmod(mode)
    for strict in (False, True):
        assert_multiplies(nnkiln.compile(path, strict=strict))
    assert (work.count("compile"), len(list(cache.iterdir()))) == (3, 2)


def test_files_are_private_under_any_umask(path, cache):
    usual = os.umask(0)
    try:
        nnkiln.compile(path)
    finally:
        os.umask(usual)
    assert [x.stat().st_mode & 0o777 for x in (cache, *cache.iterdir())] == [0o700, 0o600, 0o600]


def test_a_full_disk_leaves_nothing_half_written(path, cache):
    assert in_child(lambda: limit_files(1000) or assert_multiplies(nnkiln.compile(path))) == 0
    assert [(x.suffix, x.stat().st_size < 1000) for x in cache.iterdir()] == [(".nnkiln", True)]


def test_what_killed_writers_leave_is_ignored_and_bounded(path, cache, work, monkeypatch):
    monkeypatch.setattr(folder, "MOST_FILES", 3)
    for _ in range(4):
        status = in_child(lambda: limit_files(1000, signal.SIG_DFL) or nnkiln.compile(path))
        assert status == -signal.SIGXFSZ
    assert sorted(x.stat().st_size == 1000 for x in cache.iterdir()) == [False, True, True]
    for _ in range(2):
        assert_multiplies(nnkiln.compile(path))
    assert work.count("compile") == 1


def test_racing_writers_and_trimmers_never_show_a_reader_another_entry(cache, monkeypatch):
    monkeypatch.setattr(folder, "MOST_FILES", 6)

    def race(writer):
        hits = 0
        for turn in range(150):
            digit = str(turn % 9)
            folder.write(cache, digit * 64, [digit, writer], [f"{digit}{writer}".encode() * 20_000])
            if found := folder.read(cache, digit * 64):
                (own, author), (block,) = found
                assert (own, block.tobytes()) == (digit, f"{digit}{author}".encode() * 20_000)
                hits += 1
        assert hits

    racers = [forked(functools.partial(race, writer)) for writer in range(3)]
    assert [status_of(racer) for racer in racers] == [0, 0, 0]
    assert len(list(cache.iterdir())) <= 6 + len(racers)


def test_a_read_only_cache_is_still_read(path, work, monkeypatch):
    data = path.read_bytes()
    with tempfile.TemporaryDirectory() as name:
        monkeypatch.setenv("NNKILN_CACHE", name)
        nnkiln.compile(data)
        entries = sorted(Path(name).iterdir())
        # Root may write anywhere, and another user may not be able to read the source.
        monkeypatch.setattr("nnkiln.cache.compilation.source_has_changed", lambda: False)

        def child():
            Path(name).chmod(0o500)
            if os.geteuid() == 0:
                for each in (name, *entries):
                    os.chown(each, NOBODY, NOBODY)
                os.setuid(NOBODY)
            for strict in (False, True, True):
                assert_multiplies(nnkiln.compile(data, strict=strict))
            assert work.count("compile") == 3

        assert in_child(child) == 0
        assert sorted(Path(name).iterdir()) == entries


@pytest.mark.parametrize("is_hashed", [False, True])
def test_nothing_is_kept_after_an_upgrade_under_the_process(path, cache, monkeypatch, is_hashed):
    package = path.with_name("package")
    package.mkdir()
    module = Path(shutil.copy(nnkiln.__file__, package))
    monkeypatch.setattr(keys, "_PACKAGE", package)
    monkeypatch.setattr(keys, "_toolchain", functools.cache(keys._toolchain.__wrapped__))
    if is_hashed:
        assert keys._toolchain()
    monkeypatch.setattr("nnkiln.started.IMPORTED_AT", module.stat().st_ctime - 1)
    assert_multiplies(nnkiln.compile(path))
    assert not cache.exists()


@pytest.mark.parametrize("setting", ["", "product.onnx/under_a_file"])
def test_without_a_folder_it_compiles_each_time(path, work, monkeypatch, setting):
    monkeypatch.chdir(path.parent)
    monkeypatch.setenv("NNKILN_CACHE", setting)
    for _ in range(2):
        assert_multiplies(nnkiln.compile(path))
    assert (work.count("compile"), list(path.parent.iterdir())) == (2, [path])


def test_the_default_is_in_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("NNKILN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert folder.location() == Path(tmp_path, "nnkiln")


def test_the_files_used_longest_ago_go_and_other_files_stay(cache, monkeypatch):
    monkeypatch.setattr(folder, "MOST_BYTES", 3500)
    cache.mkdir(0o700)
    (cache / "notes.txt").write_bytes(bytes(5000))
    (cache / f"{'f' * 64}.nnkiln-00").write_bytes(b"of a killed writer")
    for age, digit in enumerate("123"):
        folder.write(cache, digit * 64, None, [bytes(1000)])
        os.utime(cache / f"{digit * 64}.nnkiln", (age, age))
    os.utime(cache / f"{'f' * 64}.nnkiln-00", (9, 9))
    assert folder.read(cache, "1" * 64)
    folder.write(cache, "4" * 64, None, [bytes(1000)])
    folder.write(cache, "5" * 64, None, [bytes(4000)])
    assert sorted(file.name[0] for file in cache.iterdir()) == [*"134n"]
