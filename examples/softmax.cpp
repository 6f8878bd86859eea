// softfuzz check examples/softmax.cpp:nn::softmax      passes, as float and as double
// softfuzz check examples/softmax.cpp --op cross_entropy
//     --call 'nn::losses(out, x, labels, rows, n)'     passes: a batch, with int labels
//     --call 'nn::loss_via_softmax(x, n, *labels)'     fails: a small probability underflows
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

namespace nn {

// In place.
template <class T> void softmax(T *x, std::size_t n) {
    const T peak = *std::max_element(x, x + n);
    double total = 0;
    for (std::size_t i = 0; i < n; i++) total += x[i] = std::exp(x[i] - peak);
    for (std::size_t i = 0; i < n; i++) x[i] /= total;
}

template <class T> void losses(T *out, const T *x, const int *labels, int rows, int n) {
    for (int row = 0; row < rows; row++, x += n) {
        const T peak = *std::max_element(x, x + n);
        double total = 0;
        for (int i = 0; i < n; i++) total += std::exp(x[i] - peak);
        out[row] = std::log(total) - (x[labels[row]] - peak);
    }
}

inline float loss_via_softmax(const float *x, int n, int label) {
    std::vector<float> p(x, x + n);
    softmax(p.data(), p.size());
    return -std::log(p[label]);
}

}  // namespace nn
