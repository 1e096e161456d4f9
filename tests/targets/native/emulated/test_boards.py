"""The harness is checked on assembly whose length, stack and faults are known."""

import io

import pytest

from support.boards import BOARDS, Share, execute, read_run

CORTEX_M = [name for name in BOARDS if name.startswith("cortex-m")]
SCRIPT = """
    #include "harness.h"
    int probe(void *);
    static _Alignas(4) uint8_t memory[16];
    void script(void) {
        poison(memory, sizeof memory);
        measure(probe, memory);
        check_guard(memory + 8, 8);
    }
"""


def run_assembly(name, body, profile=None):
    assembly = f"""
        .syntax unified; .thumb; .global probe; .type probe, %function
        probe: {body}; movs r0, 7; bx lr
        .size probe, . - probe
    """
    sent = execute(BOARDS[name], {"script.c": SCRIPT, "probe.s": assembly}, profile=profile)
    return read_run(BOARDS[name], io.BytesIO(sent), [])


@pytest.mark.parametrize("name", CORTEX_M)
def test_instructions_and_stack_are_measured(name):
    turns, profile = 20_000, {}
    frame = "sub sp, 200; str r0, [sp]; add sp, 200"
    run = run_assembly(name, f"{frame}; ldr r1, ={turns}; 1: nop; subs r1, 1; bne 1b", profile)
    instructions = 3 + 1 + 3 * turns + 2
    assert profile == {"probe": Share(1, instructions)}
    assert abs(run.instructions - instructions) <= BOARDS[name].instructions_per_tick
    assert (run.status, run.stack_bytes) == (7, 200)


def test_a_write_past_the_arena_is_noticed():
    with pytest.raises(AssertionError, match="a write outside the arena"):
        run_assembly("cortex-m4", "movs r1, 0; strb r1, [r0, 8]")


@pytest.mark.parametrize(
    ("name", "access"), [("cortex-m0plus", "ldr r1, [r0]"), ("cortex-m4", "ldrd r2, r3, [r0]")]
)
def test_unaligned_accesses_fault_as_on_the_real_core(name, access):
    assert run_assembly(name, access).status == 7
    with pytest.raises(AssertionError, match="hard fault"):
        run_assembly(name, f"adds r0, 1; {access}")
