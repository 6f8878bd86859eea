/* A softmax that trades accuracy for speed: its exp is a polynomial, good to about 1e-4.
 *
 *   softfuzz check examples/fast_softmax.c:softmax --cflags '-O3 -fopenmp-simd -fno-trapping-math' \
 *       --accuracy 1e-3
 */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* exp(x) for x <= 0, as 2^k times a cubic in the fraction. */
static inline float fast_exp(float x) {
    float power = x * 1.44269504f;
    float held = power < -126.0f ? -126.0f : power;
    float whole = floorf(held), f = held - whole;
    float cubic = 0.99992522f + f * (0.69583354f + f * (0.22606716f + f * 0.07802452f));
    int32_t bits = ((int32_t)whole + 127) << 23;
    float scale;
    memcpy(&scale, &bits, sizeof scale);
    /* Without this 0, a masked logit would keep a probability. */
    return power < -126.0f ? 0.0f : cubic * scale;
}

void softmax(const float *restrict x, float *restrict out, size_t n) {
    float top = -INFINITY;
#pragma omp simd reduction(max : top)
    for (size_t i = 0; i < n; i++) top = x[i] > top ? x[i] : top;

    for (size_t i = 0; i < n; i++) out[i] = fast_exp(x[i] - top);

    double total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t i = 0; i < n; i++) total += out[i];

    float inverse = (float)(1 / total);
    for (size_t i = 0; i < n; i++) out[i] *= inverse;
}
