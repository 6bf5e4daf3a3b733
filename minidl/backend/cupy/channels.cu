// Sums over each channel of (N, C, L), and batch normalisation. Results are (C, N, L).
//
// A block of threads sums one of a channel's `parts`. Most channels have one part, and are done in
// one launch. Otherwise the caller adds up the parts' sums, (C, parts).

#define MOST_THREADS 256  // in a block, as in launch.py

struct Pair {
    double first, second;  // a long float sum drifts
};

// Sums term(n, l) over this block's part. Returns true in the one thread that has the `total`.
template <typename Term>
__device__ bool sum_part(Index parts, Index batch, Index length, Pair& total, Term term) {
    __shared__ Pair of_threads[MOST_THREADS];
    total = {0, 0};
    Index first = blockIdx.x % parts * blockDim.x + threadIdx.x;
    for (Index element = first; element < batch * length; element += parts * blockDim.x) {
        Index n = element;
        Index l = peel(n, length);
        Pair terms = term(n, l);
        total.first += terms.first;
        total.second += terms.second;
    }
    of_threads[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x != blockDim.x - 1) return false;
    for (unsigned other = 0; other < threadIdx.x; other++) {
        total.first += of_threads[other].first;
        total.second += of_threads[other].second;
    }
    return true;
}

__device__ inline T at(const T* x, const Strides& xs, Index n, Index c, Index l) {
    return x[xs.of(n, c) + l * xs.x];
}

KERNEL sum_elements(Index parts, Index batch, Index length, const T* x, Strides xs, T* sums) {
    Index c = blockIdx.x / parts;
    Pair total;
    auto term = [&](Index n, Index l) { return Pair{at(x, xs, n, c, l), 0}; };
    if (sum_part(parts, batch, length, total, term)) sums[blockIdx.x] = total.first;
}

KERNEL sum_squared_deviations(Index parts, Index batch, Index length, const T* x, Strides xs,
                              const T* mean, T* sums) {
    Index c = blockIdx.x / parts;
    Pair total;
    auto term = [&](Index n, Index l) {
        double deviation = at(x, xs, n, c, l) - mean[c];
        return Pair{deviation * deviation, 0};
    };
    if (sum_part(parts, batch, length, total, term)) sums[blockIdx.x] = total.first;
}

// For one part only. Deviations from the channel's first element are small enough to square.
KERNEL moments(Index parts, Index batch, Index length, const T* x, Strides xs, const T* weight,
               T eps, T* mean, T* variance, T* inverse_std, T* scale) {
    Index c = blockIdx.x;
    double centre = at(x, xs, 0, c, 0);
    Pair total;
    auto term = [&](Index n, Index l) {
        double deviation = at(x, xs, n, c, l) - centre;
        return Pair{deviation, deviation * deviation};
    };
    if (!sum_part(parts, batch, length, total, term)) return;
    double shift = total.first / (batch * length);
    double spread = total.second / (batch * length) - shift * shift;
    mean[c] = centre + shift;
    variance[c] = spread < 0 ? 0 : spread;
    inverse_std[c] = 1 / sqrt(variance[c] + eps);
    scale[c] = weight[c] * inverse_std[c];
}

KERNEL batch_norm(Index count, Index batch, Index length, const T* x, Strides xs, const T* mean,
                  const T* scale, const T* bias, Index has_relu, T* y) {
    FOR_EACH(i, count) {
        Index c = i;
        Index l = peel(c, length);
        Index n = peel(c, batch);
        T value = (at(x, xs, n, c, l) - mean[c]) * scale[c] + bias[c];
        y[i] = has_relu && value < 0 ? (T)0 : value;
    }
}

// With `has_relu`, `grad` is that of a ReLU's result y, and passes only where y is positive.
#define INCOMING(n, c, l) \
    (has_relu && at(y, ys, n, c, l) <= 0 ? (T)0 : at(grad, gs, n, c, l))

KERNEL batch_norm_sums(Index parts, Index batch, Index length, const T* x, Strides xs,
                       const T* grad, Strides gs, const T* y, Strides ys, Index has_relu,
                       const T* mean, const T* inverse_std, T* weight_grad, T* bias_grad) {
    Index c = blockIdx.x / parts;
    Pair total;
    auto term = [&](Index n, Index l) {
        T incoming = INCOMING(n, c, l);
        return Pair{incoming * ((at(x, xs, n, c, l) - mean[c]) * inverse_std[c]), incoming};
    };
    if (!sum_part(parts, batch, length, total, term)) return;
    weight_grad[blockIdx.x] = total.first;
    bias_grad[blockIdx.x] = total.second;
}

KERNEL batch_norm_grad(Index count, Index batch, Index length, const T* x, Strides xs,
                       const T* grad, Strides gs, const T* y, Strides ys, Index has_relu,
                       const T* mean, const T* inverse_std, const T* weight, const T* weight_grad,
                       const T* bias_grad, T* x_grad) {
    FOR_EACH(i, count) {
        Index c = i;
        Index l = peel(c, length);
        Index n = peel(c, batch);
        T normal = (at(x, xs, n, c, l) - mean[c]) * inverse_std[c];
        T through_moments = (bias_grad[c] + normal * weight_grad[c]) / (T)(batch * length);
        x_grad[i] = (INCOMING(n, c, l) - through_moments) * (weight[c] * inverse_std[c]);
    }
}
