// Kernels that treat each element alone. All their arrays are dense, and in the same order.

KERNEL relu(Index count, const T* x, T* y) {
    FOR_EACH(i, count) y[i] = x[i] < 0 ? (T)0 : x[i];  // this way NaN stays
}

KERNEL relu_grad(Index count, const T* y, const T* grad, T* x_grad) {
    FOR_EACH(i, count) x_grad[i] = y[i] <= 0 ? (T)0 : grad[i];
}

KERNEL error_function(Index count, const T* x, T* y) {
    FOR_EACH(i, count) y[i] = erf(x[i]);
}

// The SplitMix64 generator, whose i-th draw needs none of the draws before it.
__device__ inline unsigned long long draw(unsigned long long seed, Index i) {
    unsigned long long bits = seed + (i + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
    return bits ^ (bits >> 31);
}

// `threshold` is the probability to keep an element, times 2^32.
KERNEL dropout_mask(Index count, unsigned long long seed, unsigned long long threshold, T scale,
                    T* mask) {
    FOR_EACH(i, count) mask[i] = (draw(seed, i) >> 32) < threshold ? scale : (T)0;
}

KERNEL one_hot(Index count, Index classes, const long long* labels, T* y) {
    FOR_EACH(i, count) y[i] = labels[i / classes] == i % classes;
}

// In place. Each channel's elements come in runs of `run`.
KERNEL add_bias_and_relu(Index count, Index channels, Index run, const T* bias, T* y) {
    FOR_EACH(i, count) {
        T value = y[i] + bias[i / run % channels];
        y[i] = value < 0 ? (T)0 : value;
    }
}

KERNEL norm_scale(Index count, const T* variance, const T* weight, T eps, T* inverse_std,
                  T* scale) {
    FOR_EACH(i, count) {
        inverse_std[i] = 1 / sqrt(variance[i] + eps);
        scale[i] = weight[i] * inverse_std[i];
    }
}

KERNEL update_running(Index count, T* mean, T* variance, const T* new_mean, const T* new_variance,
                      T momentum, T correction) {
    FOR_EACH(i, count) {
        mean[i] += momentum * (new_mean[i] - mean[i]);
        variance[i] += momentum * (new_variance[i] * correction - variance[i]);
    }
}
