/* Recognises a handwritten digit, with no heap and no operating system. */

#include "digits.h"
#include "semihosting.h"

static const char picture[digits_INPUT_0_DIM_1][digits_INPUT_0_DIM_2 + 1] = {
    " +####+ ",
    "    .#+ ",
    "    +#  ",
    "  +###+ ",
    "   ##.  ",
    "   #+   ",
    "  +#    ",
    "  #+    ",
};

static _Alignas(digits_ARENA_ALIGN) uint8_t arena[digits_ARENA_BYTES];

static int8_t quantized_ink(char shade) {
    float ink = shade == '#' ? 1.0f : shade == '+' ? 0.6f : shade == '.' ? 0.3f : 0.0f;
    return (int8_t)((int)(ink / digits_INPUT_0_SCALE + 0.5f) + digits_INPUT_0_ZERO_POINT);
}

int main(void) {
    digits_init(arena);

    int8_t *pixel = digits_input_0(arena);
    for (int row = 0; row < digits_INPUT_0_DIM_1; row++) {
        host_print(picture[row]);
        host_print("\n");
        for (int column = 0; column < digits_INPUT_0_DIM_2; column++)
            *pixel++ = quantized_ink(picture[row][column]);
    }

    if (digits_run(arena) != 0) return 1;

    const int8_t *scores = digits_output_0(arena);
    int best = 0;
    for (int digit = 1; digit < digits_OUTPUT_0_COUNT; digit++)
        if (scores[digit] > scores[best]) best = digit;
    host_print("answer: ");
    host_print((const char[]){(char)('0' + best), '\n', 0});
    return 0;
}
