/* The steps of which a test's script is made. */

#include <stddef.h>
#include <stdint.h>

void script(void);

void receive(void *data, size_t size);
void send(const void *data, size_t size);
void poison(volatile uint8_t *memory, size_t size);
void check_guard(const uint8_t *guard, size_t size);
/* Calls the function and sends its status, its clock ticks (or -1) and its bytes of stack. */
void measure(int (*run)(void *), void *arena);
