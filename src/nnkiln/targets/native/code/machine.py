"""From LLVM text to an object file or assembly."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from nnkiln.locks import adopted, new_lock

# A target machine is shared, and is not safe to use from two threads.
_LOCK = new_lock()
# Every call of LLVM takes this, also the one that unloads code as an executable is dropped.
adopted(llvm.ffi.lib._lock._lock)


@dataclass(frozen=True, slots=True)
class Machine:
    """What LLVM needs to know of a processor."""

    triple: str
    cpu: str
    features: str = ""
    abi: str = ""  # where the triple does not tell it
    relocation: str = "pic"
    code_model: str = "small"


@cache
def host_features() -> frozenset[str]:
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


@cache
def host_machine() -> Machine:
    features = llvm.get_host_cpu_features().flatten()
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def object_code(text: str, machine: Machine) -> bytes:
    with _prepared(text, machine) as (target, module):
        return bytes(target.emit_object(module))


def assembly(text: str, machine: Machine) -> str:
    with _prepared(text, machine) as (target, module):
        return str(target.emit_assembly(module))


@cache
def target_machine(machine: Machine) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu,
        machine.features,
        opt=2,
        reloc=machine.relocation,
        codemodel=machine.code_model,
        abiname=machine.abi,
    )


@cache
def _passes() -> Any:
    """Kernels arrive vectorised and unrolled, so two passes do: more would only cost time.

    One manager serves all modules, because llvmlite never frees one.
    """
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_aggressive_dce_pass()
    return passes


@contextmanager
def _prepared(text: str, machine: Machine) -> Iterator[tuple[Any, Any]]:
    # A context of its own lets LLVM free the module's types and constants.
    with _LOCK, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        target = target_machine(machine)
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        with llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()) as builder:
            _passes().run(module, builder)
        yield target, module
