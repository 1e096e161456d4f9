/* The start of the memories of Arm's MPS2 board with a Cortex-M4, cut down to a small chip's. */

MEMORY {
    BOOT : ORIGIN = 0x00000000, LENGTH = 1K
    FLASH : ORIGIN = 0x00000400, LENGTH = 63K
    RAM : ORIGIN = 0x20000000, LENGTH = 8K
}

INCLUDE sections.ld
