/* softfuzz check examples/softmax.c:softmax                 passes
 * softfuzz check examples/softmax.c:softmax_from_zero       fails: wrong-shift
 * softfuzz check examples/softmax.c:log_softmax --op log_softmax --cflags=-ffast-math
 *                                                           see what the flag does
 */
#include <math.h>
#include <stdio.h>

static double maximum(const double *z, int n, double start) {
    for (int i = 0; i < n; i++)
        if (z[i] > start) start = z[i];
    return start;
}

static void normalise(const double *z, double *out, int n, double shift) {
    double total = 0;
    for (int i = 0; i < n; i++) total += out[i] = exp(z[i] - shift);
    for (int i = 0; i < n; i++) out[i] /= total;
}

void softmax(const double *z, double *out, int n) {
    normalise(z, out, n, maximum(z, n, -INFINITY));
}

/* A row that lies wholly below zero is not shifted at all. */
void softmax_from_zero(const double *z, double *out, int n) {
    normalise(z, out, n, maximum(z, n, 0));
}

void log_softmax(const double *z, double *out, int n) {
    double shift = maximum(z, n, -INFINITY), total = 0;
    for (int i = 0; i < n; i++) total += exp(z[i] - shift);
    double log_total = log(total);
    for (int i = 0; i < n; i++) out[i] = (z[i] - shift) - log_total;
}

int main(void) {
    double z[] = {2, 1, 0.1}, p[3];
    softmax(z, p, 3);
    printf("%.3f %.3f %.3f\n", p[0], p[1], p[2]);
    return 0;
}
