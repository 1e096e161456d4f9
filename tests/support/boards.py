"""Links models into a program and runs it in QEMU, between guard bytes and on a painted stack."""

import io
import math
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnkiln import TensorInfo
from nnkiln.building.header import Interface, header_text
from nnkiln.targets.native.firmware.entry_points import unit_of
from nnkiln.targets.native.firmware.fitting import compile_image
from support.outside import tool

FIRMWARE = Path(__file__).resolve().parents[2] / "examples" / "firmware"
HARNESS = Path(__file__).with_name("harness")
GUARD_BYTES = 256
SECONDS = 120

MEMORY = """
MEMORY {{
    BOOT : ORIGIN = {boot:#x}, LENGTH = 1K
    FLASH : ORIGIN = {flash:#x}, LENGTH = 4M - 1K
    RAM : ORIGIN = {ram:#x}, LENGTH = 4M
}}
INCLUDE sections.ld
"""
ARENA = """
#include "{name}.h"
static _Alignas(128) uint8_t {name}_memory[{name}_ARENA_ALIGN + {name}_ARENA_BYTES + 2 * {guard}];
static uint8_t *const {name}_arena = {name}_memory + {guard} + {name}_ARENA_ALIGN;
static void {name}_check_guards(void) {{
    check_guard({name}_memory, {name}_arena - {name}_memory);
    check_guard({name}_arena + {name}_ARENA_BYTES, {guard});
}}
"""


class Board(NamedTuple):
    compiler: str
    emulator: str
    start: Path = HARNESS / "process.c"
    memory: str = ""
    instructions_per_tick: float = 0  # and so the resolution of a count


class Program(NamedTuple):
    name: str
    files: dict  # NAME.h, and NAME.o or NAME.c
    outputs: list  # anything with a dtype and a shape


class Run(NamedTuple):
    outputs: list
    instructions: int | None  # None without a clock, unless the run is traced
    stack_bytes: int
    status: int = 0


class Share(NamedTuple):
    calls: int
    instructions: int


def _cortex_m(core, machine, megahertz, boot=0, flash=0x400, ram=0x2000_0000):
    return Board(
        f"arm-none-eabi-gcc -mcpu={core} -nostartfiles -T memory.ld -Wl,-z,noexecstack",
        # An instruction takes exactly one nanosecond of the board's time.
        f"qemu-system-arm -M {machine} -icount shift=0 -nodefaults -display none -semihosting"
        " -kernel",
        FIRMWARE / "startup.c",
        MEMORY.format(boot=boot, flash=flash, ram=ram),
        1000 / megahertz,
    )


def _risc_v(bits, extensions, abi):
    return Board(
        f"riscv64-unknown-elf-gcc -march=rv{bits}{extensions} -mabi={abi} -nostdlib -Wl,--no-relax",
        f"qemu-riscv{bits}",
    )


def _cortex_a(core):
    compiler = "clang --target=aarch64-linux-gnu -fuse-ld=lld -static -nostdlib"
    return Board(compiler, f"qemu-aarch64 -cpu {core}")


# A Cortex-M0 has the instructions of the M0+, and faults on unaligned accesses as that does.
_LARGE_MICROBIT = (
    "microbit -global nrf51-soc.flash-size=4194304 -global nrf51-soc.sram-size=4194304"
)
BOARDS = {
    "cortex-m0plus": _cortex_m("cortex-m0plus", _LARGE_MICROBIT, 16),
    "cortex-m4": _cortex_m("cortex-m4", "mps2-an386", 25),
    "cortex-m7": _cortex_m("cortex-m7", "mps2-an500", 25),
    "cortex-m33": _cortex_m("cortex-m33", "mps2-an505", 20, 0x1000_0000, 0x1000_0400, 0x3800_0000),
    "cortex-m55": _cortex_m("cortex-m55", "mps3-an547", 32, 0, 0x6000_0000, 0x2100_0000),
    "rv32imc": _risc_v(32, "imc", "ilp32"),
    "rv32imac": _risc_v(32, "imac", "ilp32"),
    "rv32imafc": _risc_v(32, "imafc", "ilp32f"),
    "rv64imac": _risc_v(64, "imac", "lp64"),
    "rv64gc": _risc_v(64, "imafdc", "lp64d"),
    "cortex-a53": _cortex_a("cortex-a53"),
    "cortex-a76": _cortex_a("cortex-a76"),
}


def call(command, folder):
    program, *arguments = map(str, command)
    done = subprocess.run(
        [tool(program), *arguments],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=SECONDS,
    )
    assert done.returncode == 0, f"{program}: status {done.returncode}\n{done.stderr}"
    return done.stdout + done.stderr


def execute(board, files, inputs=b"", options=(), profile=None):
    """Builds the files, which define `script`, and returns what that sends.

    A dictionary as `profile` receives the Share of each function that `measure` leads to.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, content in (files | {"memory.ld": board.memory, "inputs": inputs}).items():
            (folder / file).write_bytes(content.encode() if isinstance(content, str) else content)
        sources = [file for file in files if file.endswith((".c", ".o", ".s"))]
        sources += [HARNESS / "harness.c", board.start]
        paths = ["-I", HARNESS, "-I", FIRMWARE, "-L", FIRMWARE]
        helpers = ["-lgcc"] if "gcc" in board.compiler else []
        compiler = [*board.compiler.split(), *options, "-O2", "-ffreestanding", *paths]
        call([*compiler, *sources, *helpers, "-o", "program"], folder)
        emulator, *arguments = board.emulator.split()
        tracing = [] if profile is None else ["-d", "op,exec,nochain", "-D", "trace"]
        call([emulator, *tracing, *arguments, "program"], folder)
        if profile is not None:
            with (folder / "trace").open() as trace:
                profile |= _shares(trace)
        return (folder / "outputs").read_bytes()


def _shares(trace):
    """QEMU lists a block's instructions when it translates them, and names it at each run."""
    lengths, listed, callers = {}, 0, []
    calls, instructions = Counter(), Counter()
    for line in trace:
        if line.startswith(" ----"):
            listed += 1
        elif line.startswith("Trace"):
            _, _, block, _, *symbol = line.split()
            function = "".join(symbol)
            if listed:
                lengths[block], listed = listed, 0
            if function in callers:
                del callers[callers.index(function) + 1 :]
            else:
                callers.append(function)
                calls[function] += "measure" in callers
            if "measure" in callers[:-1] and "send" not in callers:
                instructions[function] += lengths[block]
        elif line.startswith("Stopped execution") and instructions[function]:
            instructions[function] -= lengths[block]  # it was named, but did not start
    return {name: Share(calls[name], count) for name, count in instructions.items() if count}


def read_run(board, stream, like):
    """Takes the report of one `measure`, and then outputs of the types `like`."""
    status, ticks, stack_bytes = map(int, np.frombuffer(stream.read(12), np.int32))
    outputs = [np.frombuffer(stream.read(_nbytes(y)), y.dtype).reshape(y.shape) for y in like]
    instructions = round(ticks * board.instructions_per_tick) if ticks >= 0 else None
    return Run(outputs, instructions, stack_bytes, status)


def _nbytes(tensor):
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def run_programs(board, steps, options=(), profile=None):
    """A step is a Program and its inputs, or None for them to initialise it again.

    Returns a Run for each step with inputs. Each arena is poisoned, and aligned no more than asked.
    """
    programs = {program.name: program for program, _ in steps}
    heading, body, files = ['#include "harness.h"'], [], {}
    for name, program in programs.items():
        heading.append(ARENA.format(name=name, guard=GUARD_BYTES))
        body += [f"poison({name}_memory, sizeof {name}_memory);", f"{name}_init({name}_arena);"]
        files |= program.files
    for (name, _, outputs), inputs in steps:
        arena = f"{name}_arena"
        if inputs is None:
            body.append(f"{name}_init({arena});")
            continue
        body += [f"receive({name}_input_{k}({arena}), {x.nbytes});" for k, x in enumerate(inputs)]
        body.append(f"measure({name}_run, {arena});")
        body += [f"send({name}_output_{k}({arena}), {_nbytes(y)});" for k, y in enumerate(outputs)]
        body.append(f"{name}_check_guards();")
    files["script.c"] = "\n".join([*heading, "void script(void) {", *body, "}"])
    calls = [(program, inputs) for program, inputs in steps if inputs is not None]
    data = b"".join(x.tobytes() for _, inputs in calls for x in inputs)
    sent = io.BytesIO(execute(board, files, data, options, profile))
    return [read_run(board, sent, program.outputs) for program, _ in calls]


def abi_options(cpu):
    """A program for the soft ABI leaves the FPU off, so that any use of it faults."""
    triple, features = cpu.machine.triple, cpu.machine.features
    if not triple.startswith("thumb"):
        return []
    if triple.endswith("hf"):
        return ["-mfloat-abi=hard"]
    return ["-mfloat-abi=soft" if "+soft-float" in features else "-mfloat-abi=softfp"]


def run_image(image, cpu, inputs, like, profile=None):
    """One call of a DeviceImage for any record. `like` has the dtype and shape of each output."""
    build = compile_image(cpu, image, unit_of(image, cpu, "m", None))
    tensors = ([TensorInfo("", x.shape, x.dtype) for x in each] for each in (inputs, like))
    interface = Interface("m", "a graph", "its own", *tensors)
    header = header_text(interface, image, cpu.name, cpu.alignment, build.stack_bytes, False)
    step = Program("m", {"m.h": header, "m.o": build.object_code}, like), inputs
    (run,) = run_programs(BOARDS[cpu.name], [step], abi_options(cpu), profile)
    assert run.stack_bytes <= build.stack_bytes
    return run
