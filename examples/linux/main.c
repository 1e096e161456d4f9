/* Recognises a digit from 8x8 amounts of ink, 0 to 255, on the standard input. */

#include <stdio.h>

#include "digits.h"

static _Alignas(digits_ARENA_ALIGN) uint8_t arena[digits_ARENA_BYTES];

int main(void) {
    digits_init(arena);

    int8_t *pixels = digits_input_0(arena);
    for (int i = 0; i < digits_INPUT_0_COUNT; i++) {
        float ink;
        if (scanf("%f", &ink) != 1 || !(ink >= 0 && ink <= 255)) {
            fprintf(stderr, "expected %d numbers from 0 to 255\n", digits_INPUT_0_COUNT);
            return 2;
        }
        int steps = (int)(ink / 255 / digits_INPUT_0_SCALE + 0.5f);
        pixels[i] = (int8_t)(steps + digits_INPUT_0_ZERO_POINT);
    }

    int status = digits_run(arena);
    if (status != 0) {
        fprintf(stderr, "the model failed with status %d; see digits.h\n", status);
        return 1;
    }

    const int8_t *scores = digits_output_0(arena);
    int best = 0;
    for (int digit = 1; digit < digits_OUTPUT_0_COUNT; digit++)
        if (scores[digit] > scores[best]) best = digit;
    float score = digits_OUTPUT_0_SCALE * (float)(scores[best] - digits_OUTPUT_0_ZERO_POINT);
    printf("answer: %d (score %.3f)\n", best, score);
    return 0;
}
