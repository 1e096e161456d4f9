/* Brings any Cortex-M from reset to main(). */

#include <stdint.h>

#include "semihosting.h"

#define COPROCESSOR_ACCESS (*(volatile uint32_t *)0xE000ED88)

extern uint32_t data_in_flash[], data_start[], data_end[], bss_start[], bss_end[], stack_top[];
int main(void);

void reset(void) {
#if defined(__ARM_FP) || defined(__ARM_FEATURE_MVE)
    /* The floating-point unit and Helium are off until this is set. */
    COPROCESSOR_ACCESS |= 0xFu << 20;
    __asm__ volatile("dsb; isb" ::: "memory");
#endif
    for (uint32_t *from = data_in_flash, *to = data_start; to < data_end;) *to++ = *from++;
    for (uint32_t *word = bss_start; word < bss_end;) *word++ = 0;
    host_exit(main());
}

static void fault(void) {
    host_print("hard fault\n");
    host_exit(1);
}

/* No other exception is enabled, so every fault arrives as a hard fault. */
__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*reset)(void), (*non_maskable_interrupt)(void), (*hard_fault)(void);
} vectors = {stack_top, reset, fault, fault};
