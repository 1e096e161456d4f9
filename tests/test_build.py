import re
import subprocess

import numpy as np
import pytest

import nnkiln
from nnkiln.demo import MODEL
from nnkiln.seeded import seeded_inputs
from nnkiln.targets.native.devices import DEVICES
from support.host_programs import linked, run_in_turn
from support.onnx_text import parsed
from support.outside import tool
from support.tflite_models import Operator, Tensor, const, model, one_operator

EMITS = ("object", "c")
HOSTILE = 'a*/ #error /* ??/\n\\\n\r"\x1b é\U0001f600 \\'


@pytest.fixture(autouse=True)
def _gcc():
    tool("gcc")


def onnx_model(text):
    return parsed(text).SerializeToString()


def dense(name="x"):
    random = np.random.default_rng(1)
    weights = const(random.integers(-127, 128, (6, 10)), "int8", scale=0.01)
    x, y = Tensor("int8", (1, 10), 0.1, -3, name=name), Tensor("int8", (1, 6), 0.25, 5)
    return one_operator("FULLY_CONNECTED", [x, weights, None], y, "FullyConnected")


def running_sum():
    """Adds each input to a variable, and gives the total."""
    handle, x = Tensor("resource"), Tensor("int32", (3,))
    before, after = Tensor("int32", (3,)), Tensor("int32", (3,))
    named = {"container": "", "shared_name": "total"}
    main = [
        Operator("CALL_ONCE", [], [], "CallOnce", {"init_subgraph_index": 1}),
        Operator("VAR_HANDLE", [], [handle], "VarHandle", named),
        Operator("READ_VARIABLE", [handle], [before]),
        Operator("ADD", [before, x], [after], "Add"),
        Operator("ASSIGN_VARIABLE", [handle, after], []),
    ]
    first = Tensor("resource")
    start = [
        Operator("VAR_HANDLE", [], [first], "VarHandle", named),
        Operator("ASSIGN_VARIABLE", [first, const([100, 200, 300], "int32")], []),
    ]
    return model(main, [x], [after], [start])


SIGMOID = onnx_model("g (float[5] x) => (float[5] y, float[5] z) { y = Sigmoid(x) z = Neg(x) }")


def output_of(program):
    return subprocess.run([program], capture_output=True, text=True, check=True).stdout.split()


def program_printing(expressions, *reports, before="", **options):
    lines = ["#include <stdio.h>", *(f'#include "{report.name}.h"' for report in reports)]
    for name in (report.name for report in reports):
        size, alignment = f"{name}_ARENA_BYTES", f"aligned({name}_ARENA_ALIGN)"
        lines.append(f"char {name}_arena[{size}] __attribute__(({alignment}));")
    prints = "".join(f'printf("%.9g ", (double)({each}));\n' for each in expressions)
    source = "\n".join((*lines, f"int main(void) {{\n{before}\n{prints}return 0;\n}}\n"))
    return [float(word) for word in output_of(linked(source, *reports, **options))]


@pytest.mark.parametrize("emit", EMITS)
def test_a_program_gets_the_bits_of_the_reference(tmp_path, emit):
    report = nnkiln.build(MODEL, tmp_path, cpu="host", emit=emit)
    inputs = seeded_inputs(report.inputs)
    [(status, [got])] = run_in_turn(report, [inputs])
    assert status == 0
    np.testing.assert_array_equal(got, nnkiln.compile(MODEL, target="reference")(*inputs))


def test_a_lifted_kmodel_builds(tmp_path):
    nnkiln.load(SIGMOID).save(tmp_path / "lifted.kmodel")
    report = nnkiln.build(tmp_path / "lifted.kmodel", tmp_path, cpu="host")
    x = np.linspace(-2, 2, 5, dtype=np.float32)
    [(_, [y, z])] = run_in_turn(report, [[x]])
    np.testing.assert_allclose([y, z], [1 / (1 + np.exp(-x)), -x], atol=1e-6)


@pytest.mark.parametrize("emit", EMITS)
def test_state_lasts_from_run_to_run(tmp_path, emit):
    report = nnkiln.build(running_sum(), tmp_path, cpu="host", emit=emit)
    results = run_in_turn(report, [[np.int32([1, 2, 3])], [np.int32([10, 20, 30])]])
    assert [y.tolist() for _, [y] in results] == [[101, 202, 303], [111, 222, 333]]


@pytest.mark.parametrize("emit", EMITS)
def test_several_models_share_a_program_and_pass_their_self_tests(tmp_path, emit):
    sources = {"a": dense(), "b": running_sum(), "c": SIGMOID}
    reports = [
        nnkiln.build(source, tmp_path, cpu="host", name=name, emit=emit, self_test=True)
        for name, source in sources.items()
    ]
    verdicts = [f"{name}_self_test({name}_arena)" for name in sources]
    fresh = ["(b_input_0(b_arena)[0] = 7, b_run(b_arena))", "b_output_0(b_arena)[0]"]
    assert program_printing([*verdicts, *fresh], *reports) == [0, 0, 0, 0, 107]


@pytest.mark.parametrize(("factor", "verdict"), [(3.0001, 0), (3.1, -2), (-3, -2), (np.nan, -2)])
def test_the_self_test_names_the_output_that_damage_has_changed(tmp_path, factor, verdict):
    source = onnx_model(
        "g (float[4] x) => (float[4] y, float[4] z) <float[4] w = {3, 3.25, 3.5, 3.75}>"
        "{ y = Neg(x) z = Mul(x, w) }"
    )
    report = nnkiln.build(source, tmp_path, cpu="host", name="m", self_test=True)
    code, weights = report.files[1].read_bytes(), np.float32([3, 3.25, 3.5, 3.75]).tobytes()
    assert weights in code
    report.files[1].write_bytes(code.replace(weights, np.float32(factor).tobytes() + weights[4:]))
    assert program_printing(["m_self_test(m_arena)"], report) == [verdict]


def test_the_header_explains_the_status_of_a_failure(tmp_path):
    operands = [const([5, 6, 7], "int32"), Tensor("int32", (1,))]
    source = one_operator("GATHER", operands, Tensor("int32", (1,)), "Gather")
    report = nnkiln.build(source, tmp_path, cpu="host")
    (failed, _), (passed, [y]) = run_in_turn(report, [[np.int32([3])], [np.int32([2])]])
    assert (passed, y.tolist()) == (0, [7])
    assert re.search(rf" {failed}: .*GATHER.*index", report.files[0].read_text())


@pytest.mark.parametrize("compiler", [("gcc", "-std=c99"), ("g++", "-std=c++11")])
def test_the_header_describes_the_tensors_whatever_their_names(tmp_path, compiler):
    tool(compiler[0])
    path = tmp_path / "9 lives*??.tflite"
    path.write_bytes(dense(HOSTILE))
    report = nnkiln.build(path, tmp_path, cpu="host")
    assert report.name == "model_9_lives"
    assert re.fullmatch(r"[ -~\n]*", report.files[0].read_text())
    fields = {"INPUTS": 1, "INPUT_0_RANK": 2, "INPUT_0_DIM_1": 10, "OUTPUT_0_BYTES": 6}
    fields |= {"INPUT_0_ZERO_POINT": -3, "OUTPUT_0_SCALE": 0.25, "ARENA_BYTES": report.arena_bytes}
    macros = [f"{name}_{field}" for name in (report.name, "MODEL_9_LIVES") for field in fields]
    call = f"{report.name}_init({report.name}_arena)"
    assert program_printing([*macros, call], report, compiler=compiler) == [
        *fields.values()
    ] * 2 + [0]


_PAINTED = """
#include <stdio.h>
#include <string.h>
#include <ucontext.h>
#include "m.h"

static char arena[m_ARENA_BYTES] __attribute__((aligned(m_ARENA_ALIGN)));
static unsigned char stack[1 << 16];
static ucontext_t home, away;
static void nothing(void) {}
static void work(void) { m_self_test(arena); }

static int depth(void (*function)(void)) {
    size_t clean = 0;
    memset(stack, 0xA5, sizeof stack);
    getcontext(&away);
    away.uc_stack.ss_sp = stack, away.uc_stack.ss_size = sizeof stack, away.uc_link = &home;
    makecontext(&away, function, 0);
    swapcontext(&home, &away);
    while (stack[clean] == 0xA5) clean++;
    return (int)(sizeof stack - clean);
}

int main(void) { depth(nothing); printf("%d", depth(work) - depth(nothing)); return 0; }
"""


def test_the_reported_stack_bounds_a_painted_one_closely(tmp_path):
    report = nnkiln.build(MODEL, tmp_path, cpu="host", name="m", self_test=True)
    [used] = map(int, output_of(linked(_PAINTED, report)))
    assert used <= report.stack_bytes <= used + 512


@pytest.mark.parametrize("cpu", DEVICES)
def test_an_object_has_only_prefixed_names_constant_data_and_the_reported_size(tmp_path, cpu):
    report = nnkiln.build(dense(), tmp_path, cpu=cpu.upper(), name="net")
    listing = subprocess.check_output([tool("readelf"), "-WsS", report.files[1]], text=True)
    symbols = re.findall(r"(?:GLOBAL|WEAK) +\w+ +(\w+) (\w+)", listing)
    defined = {name for section, name in symbols if section != "UND"}
    assert defined == {"net_init", "net_input_0", "net_output_0", "net_run"}
    assert {name for section, name in symbols if section == "UND"} == set(report.helpers)
    loaded = re.findall(r"\] (\S+) +\w+ +\w+ \w+ (\w+) \w+ +(W?A\w*) ", listing)
    assert {name.split(".")[1] for name, _, _ in loaded} == {"text", "rodata"}
    assert not any("W" in flags for _, _, flags in loaded)
    padding = report.flash_bytes - sum(int(size, 16) for _, size, _ in loaded)
    assert 0 <= padding < len(loaded) * max(report.arena_align, 4)


@pytest.mark.parametrize(
    ("cpu", "ours", "theirs"),
    [
        ("cortex-m0+", None, "soft"),
        *(("cortex-m4", None, abi) for abi in ("soft", "softfp", "hard")),
        *((cpu, "hard", "hard") for cpu in ("cortex-m4", "cortex-m7", "cortex-m33", "cortex-m55")),
        ("cortex-m55", None, "hard"),
        ("cortex-m55", "soft", "soft"),
    ],
)
def test_gcc_links_a_cortex_m_object_without_a_word(tmp_path, cpu, ours, theirs):
    report = nnkiln.build(SIGMOID, tmp_path, cpu=cpu, float_abi=ours, name="m")
    (tmp_path / "main.c").write_text('#include "m.h"\nint _start(void *p) { return m_run(p); }\n')
    flags = [f"-mcpu={report.cpu}", f"-mfloat-abi={theirs}", "-nostdlib"]
    command = [tool("arm-none-eabi-gcc"), *flags, "main.c", "m.o", "-lgcc"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert ("__aeabi_fmul" in report.helpers) == (report.float_abi == "soft")


@pytest.mark.parametrize(
    ("cpu", "abi", "flag"),
    [
        ("rv32imafc", None, "single-float"),
        ("rv64gc", None, "double-float"),
        ("rv64gc", "softfp", "soft-float"),
        ("rv64gc", "soft", "soft-float"),
    ],
)
def test_a_risc_v_object_names_its_float_abi(tmp_path, cpu, abi, flag):
    report = nnkiln.build(SIGMOID, tmp_path, cpu=cpu, float_abi=abi)
    assert flag in subprocess.check_output([tool("readelf"), "-h", report.files[1]], text=True)
    assert ("__mulsf3" in report.helpers) == (abi == "soft")


def test_budgets_are_met_to_the_byte_or_missed_with_the_cause(tmp_path):
    def build(**budgets):
        return nnkiln.build(dense(), tmp_path, cpu="cortex-m4", **budgets)

    with pytest.raises(nnkiln.OptionError) as miss:
        build(ram=1)
    [short] = re.findall(r"RAM is ([\d,]+) bytes short.*FULLY_CONNECTED", str(miss.value))
    least = 1 + int(short.replace(",", ""))
    report = build(ram=least)
    assert report.arena_bytes + report.stack_bytes == least

    with pytest.raises(nnkiln.OptionError) as miss:
        build(flash=1)
    [short] = re.findall(r"flash is ([\d,]+) bytes short.*of weights.*of code", str(miss.value))
    least = 1 + int(short.replace(",", ""))
    assert build(flash=least).flash_bytes == least <= build().flash_bytes


def test_more_ram_is_used_only_as_far_as_it_is_given(tmp_path):
    x, pooled, y = (Tensor("int8", (1, size, size, 8), 0.1) for size in (24, 22, 20))
    window = {"padding": "VALID", "stride_w": 1, "stride_h": 1}
    window |= {"filter_width": 3, "filter_height": 3}
    pairs = ((x, pooled), (pooled, y))
    source = model([Operator("MAX_POOL_2D", [a], [b], "Pool2D", window) for a, b in pairs])
    least, roomy = (
        nnkiln.build(source, tmp_path, cpu="cortex-m4", ram=ram) for ram in (None, "1M")
    )
    assert least.arena_bytes < roomy.arena_bytes
    budget = roomy.arena_bytes + roomy.stack_bytes - 1
    report = nnkiln.build(source, tmp_path, cpu="cortex-m4", ram=budget)
    assert least.arena_bytes <= report.arena_bytes <= budget - report.stack_bytes


@pytest.mark.parametrize("size", ["1K", "1kb", "1 KiB", "1024", "1024B", "0x400", 1024])
def test_sizes_have_many_spellings(tmp_path, size):
    source = onnx_model("g (float[600] x) => (float[600] y) { y = Neg(x) }")
    arena = nnkiln.build(source, tmp_path, emit="c").arena_bytes
    with pytest.raises(nnkiln.OptionError, match=f"RAM is {arena - 1024:,} bytes short"):
        nnkiln.build(source, tmp_path, emit="c", ram=size)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cpu": None}, "needs a cpu"),
        ({"cpu": "cortexm4"}, "did you mean cortex-m4"),
        ({"cpu": "m33"}, "did you mean cortex-m33"),
        ({"cpu": 4}, "unknown cpu"),
        ({"cpu": "cortex-m0plus", "float_abi": "hard"}, "must be soft"),
        ({"emit": "rust"}, "emit must be"),
        ({"rounding": "up"}, "rounding must be"),
        ({"signature": "s"}, "no signatures"),
        *(({"name": name}, "C identifier") for name in ("", "1a", "a-b", "../a", "é", "a\n", 3)),
        *(({"ram": size}, "ram must be") for size in (0, -1, 1.5, True, "", "lots", "3T")),
    ],
)
def test_bad_options_are_refused(tmp_path, options, cause):
    with pytest.raises(nnkiln.OptionError, match=cause):
        nnkiln.build(dense(), tmp_path / "out", **{"cpu": "host"} | options)
    assert not (tmp_path / "out").exists()


def test_shapes_must_be_known(tmp_path):
    source = onnx_model("g (float[4] x) => (int64[1, ?] y) { y = NonZero(x) }")
    with pytest.raises(nnkiln.UnsupportedError, match="depends on data: node 0"):
        nnkiln.build(source, tmp_path, cpu="host")
    source = onnx_model("g (float[N, M] x) => (float[N, M] y) { y = Neg(x) }")
    with pytest.raises(nnkiln.OptionError, match="give shapes for 'x'"):
        nnkiln.build(source, tmp_path, cpu="host")
    assert nnkiln.build(source, tmp_path, emit="c", shapes={"x": (2, 3)}).outputs[0].shape == (2, 3)


@pytest.mark.parametrize("options", [{"cpu": "cortex-m4"}, {"cpu": "rv32imc"}, {"emit": "c"}])
def test_an_arena_beyond_32_bit_offsets_is_refused(tmp_path, options):
    source = onnx_model("g (float[600000000] x) => (float[600000000] y) { y = Neg(x) }")
    with pytest.raises(nnkiln.UnsupportedError, match="the arena would take 2,400,000,0"):
        nnkiln.build(source, tmp_path, **options)
    assert nnkiln.build(source, tmp_path, cpu="rv64gc").arena_bytes >= 2_400_000_000


def test_a_failure_leaves_both_files_as_they_were(tmp_path):
    (tmp_path / "m.h").write_text("old")
    (tmp_path / "m.o").mkdir()
    with pytest.raises(nnkiln.OptionError, match=r"m\.o: cannot be written"):
        nnkiln.build(dense(), tmp_path, cpu="host", name="m")
    with pytest.raises(nnkiln.OptionError, match="cannot be made a directory"):
        nnkiln.build(dense(), tmp_path / "m.h", cpu="host", name="m")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.h", "m.o"]
    assert (tmp_path / "m.h").read_text() == "old"


def test_a_name_that_would_hide_a_system_header_is_refused(tmp_path):
    with pytest.raises(nnkiln.OptionError, match=r"stdint\.h would hide"):
        nnkiln.build(MODEL, tmp_path, emit="c", name="stdint")
