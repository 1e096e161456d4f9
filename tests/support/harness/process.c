/* Stands in for start-up code and the C library in QEMU's user mode. */

#include <stddef.h>

#include "semihosting.h"

int main(void);

void _start(void) { host_exit(main()); }

void *memmove(void *to, const void *from, size_t size) {
    volatile char *target = to;
    const char *source = from;
    if ((uintptr_t)to < (uintptr_t)from)
        for (size_t i = 0; i < size; i++) target[i] = source[i];
    else
        while (size--) target[size] = source[size];
    return to;
}

void *memcpy(void *to, const void *from, size_t size) __attribute__((alias("memmove")));

void *memset(void *to, int byte, size_t size) {
    while (size--) ((volatile char *)to)[size] = (char)byte;
    return to;
}
