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
KERNEL dropout_mask(Index count, unsigned long long seed, Index threshold, T scale, T* mask) {
    FOR_EACH(i, count) mask[i] = (Index)(draw(seed, i) >> 32) < threshold ? scale : (T)0;
}

KERNEL move_towards(Index count, T* average, const T* value, T weight) {
    FOR_EACH(i, count) average[i] += weight * (value[i] - average[i]);
}

KERNEL sgd_step(Index count, T* param, T* velocity, const T* grad, T lr, T momentum, T weight) {
    FOR_EACH(i, count) {
        T v = velocity[i] * momentum + weight * grad[i];
        velocity[i] = v;
        param[i] -= lr * v;
    }
}

// Each weight is 1 - beta.
KERNEL adam_step(Index count, T* param, T* mean, T* square, const T* grad, T mean_weight,
                 T square_weight, T step_size, T eps, T decay) {
    FOR_EACH(i, count) {
        T g = grad[i];
        T m = mean[i] + mean_weight * (g - mean[i]);
        T s = square[i] + square_weight * (g * g - square[i]);
        mean[i] = m;
        square[i] = s;
        param[i] = param[i] * decay - step_size * m / (sqrt(s) + eps);
    }
}
