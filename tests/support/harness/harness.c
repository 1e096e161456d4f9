#include "harness.h"

#include "semihosting.h"

#define PAINT 0xC5A3963Cu
#define PAINTED_WORDS 8192
#define POISON 0xA5

#if defined(__arm__)
/* SysTick counts down from 2^24 - 1. Reading its control word says whether it has run out. */
#define SYSTICK ((volatile uint32_t *)0xE000E010)
#define START_CLOCK() (SYSTICK[0] = 0, SYSTICK[1] = 0xFFFFFF, SYSTICK[2] = 0, SYSTICK[0] = 5)
#define TICKS() (-SYSTICK[2] & 0xFFFFFF)
#define CLOCK_RAN_OUT() (SYSTICK[0] >> 16 & 1)
#else
#define START_CLOCK()
#define TICKS() 0
#define CLOCK_RAN_OUT() 1
#endif

#if defined(__riscv)
#define READ_STACK_POINTER "mv %0, sp"
#else
#define READ_STACK_POINTER "mov %0, sp"
#endif

static uintptr_t inputs, outputs;

static void require(int holds, const char *complaint) {
    if (holds) return;
    host_print(complaint);
    host_exit(1);
}

static uintptr_t ask(uintptr_t operation, uintptr_t first, uintptr_t second, uintptr_t third) {
    const uintptr_t block[] = {first, second, third};
    return host_call(operation, block);
}

void receive(void *data, size_t size) {
    require(!ask(HOST_READ, inputs, (uintptr_t)data, size), "too little input\n");
}

void send(const void *data, size_t size) {
    require(!ask(HOST_WRITE, outputs, (uintptr_t)data, size), "cannot write the output\n");
}

void poison(volatile uint8_t *memory, size_t size) {
    while (size--) *memory++ = POISON;
}

void check_guard(const uint8_t *guard, size_t size) {
    while (size--) require(*guard++ == POISON, "a write outside the arena\n");
}

void measure(int (*run)(void *), void *arena) {
    volatile uint32_t *top, *word;
    __asm__ volatile(READ_STACK_POINTER : "=r"(top));
    for (word = top - PAINTED_WORDS; word < top; word++) *word = PAINT;
    START_CLOCK();
    int32_t status = run(arena), ticks = TICKS();
    for (word = top - PAINTED_WORDS; word < top && *word == PAINT;) word++;
    const int32_t report[] = {status, CLOCK_RAN_OUT() ? -1 : ticks, 4 * (top - word)};
    send(report, sizeof report);
}

int main(void) {
    const uintptr_t read_binary = 1, write_binary = 5;
    inputs = ask(HOST_OPEN, (uintptr_t)"inputs", read_binary, sizeof "inputs" - 1);
    outputs = ask(HOST_OPEN, (uintptr_t)"outputs", write_binary, sizeof "outputs" - 1);
    script();
    return 0;
}
