"""From the names that a user gives for a core and a float ABI to a processor's record."""

from __future__ import annotations

import difflib
from dataclasses import replace

from nnkiln.errors import OptionError
from nnkiln.ir.types import FLOAT32, FLOAT64
from nnkiln.targets.native.devices import DEVICES
from nnkiln.targets.native.processors import Processor, host

CHOICES = f"choose {', '.join(DEVICES)} or host"
_ALIASES = {"cortex-m0+": "cortex-m0plus", "rv32": "rv32imac", "rv64": "rv64gc"}

# The default comes first. For Cortex-M it links with any firmware, and needs no more of the chip
# than its kernels do: Helium uses the registers of the FPU.
_FLOAT_ABIS = {
    "cortex-m0plus": ("soft",),
    **dict.fromkeys(("cortex-m4", "cortex-m7", "cortex-m33"), ("soft", "softfp", "hard")),
    "cortex-m55": ("softfp", "hard", "soft"),
    **dict.fromkeys(("rv32imc", "rv32imac", "rv64imac"), ("soft",)),
    **dict.fromkeys(("rv32imafc", "rv64gc"), ("hard", "softfp", "soft")),
}


def core_named(name: object, float_abi: object = None) -> tuple[Processor, str]:
    """The record, and the float ABI that it follows."""
    key = name.strip().lower().replace("_", "-") if isinstance(name, str) else ""
    key = _ALIASES.get(key, key)
    if key not in DEVICES and key != "host":
        guesses = [each for each in DEVICES if key and each.endswith(f"-{key}")]
        guesses += difflib.get_close_matches(key, DEVICES, n=1)
        hint = f" (did you mean {guesses[0]}?)" if guesses else ""
        raise OptionError(f"unknown cpu {name!r}{hint}; {CHOICES}")
    abis = _FLOAT_ABIS.get(key, ("hard",))
    if float_abi is not None and float_abi not in abis:
        raise OptionError(f"the float ABI of {key} must be {' or '.join(abis)}, not {float_abi!r}")
    abi = str(float_abi or abis[0])
    cpu = host() if key == "host" else DEVICES[key]
    if cpu.machine.triple.startswith("thumb"):
        return _cortex_m(cpu, abi), abi
    if cpu.machine.triple.startswith("riscv"):
        return _risc_v(cpu, abi), abi
    if "linux" not in cpu.machine.triple:
        raise OptionError(f"objects are for Linux, and this is {cpu.machine.triple}; emit C")
    return cpu, abi


def may_have_fpu(name: str) -> bool:
    return "hard" in _FLOAT_ABIS.get(name, ("hard",))


def _cortex_m(cpu: Processor, abi: str) -> Processor:
    """Doubles stay in software, since many of these FPUs have single precision only."""
    machine = cpu.machine
    removed = ("-mve", "-fpregs", "+soft-float") if abi == "soft" else ("-fp64",)
    if abi == "soft" and cpu.vector_bytes > 4:
        cpu = replace(DEVICES["cortex-m33"], name=cpu.name)
    machine = replace(
        machine,
        triple=machine.triple + "hf" * (abi == "hard"),
        features=",".join(filter(None, (machine.features, *removed))),
        relocation="static",
    )
    return replace(cpu, machine=machine, square_roots=() if abi == "soft" else (FLOAT32,))


def _risc_v(cpu: Processor, abi: str) -> Processor:
    """Left to itself, LLVM passes in registers all the floats that the core has."""
    if abi != "soft":
        present = cpu.machine.features.split(",")
        roots = (dtype for dtype, name in ((FLOAT32, "+f"), (FLOAT64, "+d")) if name in present)
        cpu = replace(cpu, square_roots=tuple(roots))
    if abi == "hard":
        return cpu
    removed = ("+f", "+d") if abi == "soft" else ()
    features = ",".join(each for each in cpu.machine.features.split(",") if each not in removed)
    name = "ilp32" if cpu.index.itemsize == 4 else "lp64"
    return replace(cpu, machine=replace(cpu.machine, features=features, abi=name))
