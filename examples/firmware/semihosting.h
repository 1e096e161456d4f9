/* Semihosting: requests that a debugger or an emulator carries out for the program. */

#ifndef SEMIHOSTING_H
#define SEMIHOSTING_H

#include <stdint.h>

enum { HOST_OPEN = 1, HOST_PRINT = 4, HOST_WRITE = 5, HOST_READ = 6, HOST_EXIT = 0x20 };

#if defined(__riscv)
#define HOST_OPERATION "a0"
#define HOST_ARGUMENT "a1"
#define HOST_TRAP                                 \
    ".balign 16; .option push; .option norvc;"    \
    "slli x0, x0, 31; ebreak; srai x0, x0, 7; .option pop"
#elif defined(__aarch64__)
#define HOST_OPERATION "x0"
#define HOST_ARGUMENT "x1"
#define HOST_TRAP "hlt 0xF000"
#else
#define HOST_OPERATION "r0"
#define HOST_ARGUMENT "r1"
#define HOST_TRAP "bkpt 0xAB"
#endif

static inline uintptr_t host_call(uintptr_t operation, const void *argument) {
    register uintptr_t result __asm__(HOST_OPERATION) = operation;
    register const void *block __asm__(HOST_ARGUMENT) = argument;
    __asm__ volatile(HOST_TRAP : "+r"(result) : "r"(block) : "memory");
    return result;
}

static inline void host_print(const char *text) { host_call(HOST_PRINT, text); }

static inline void host_exit(int status) {
    const uintptr_t application_exit = 0x20026, block[] = {application_exit, (uintptr_t)status};
    for (;;) host_call(HOST_EXIT, block);
}

#endif
