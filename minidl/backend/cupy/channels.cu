// Sums over each channel of (N, C, L), and batch normalisation. Results are (C, N, L).
//
// A channel's sum is shared among `lanes` threads. Each leaves a partial sum in (C, lanes), and
// the caller adds those up.

// The sum of term(n, l) over the elements lane, lane + lanes, ... of one channel.
template <typename Term>
__device__ T sum_lane(Index lane, Index lanes, Index batch, Index length, Term term) {
    double total = 0;  // a long float sum drifts
    for (Index element = lane; element < batch * length; element += lanes) {
        Index n = element;
        Index l = peel(n, length);
        total += term(n, l);
    }
    return total;
}

__device__ inline T at(const T* x, const Strides& xs, Index n, Index c, Index l) {
    return x[xs.of(n, c) + l * xs.x];
}

KERNEL sum_elements(Index count, Index lanes, Index batch, Index length, const T* x, Strides xs,
                 T* partial) {
    FOR_EACH(i, count) {
        Index c = i;
        Index lane = peel(c, lanes);
        partial[i] = sum_lane(lane, lanes, batch, length,
                              [&](Index n, Index l) { return at(x, xs, n, c, l); });
    }
}

KERNEL sum_squared_deviations(Index count, Index lanes, Index batch, Index length, const T* x,
                              Strides xs, const T* mean, T* partial) {
    FOR_EACH(i, count) {
        Index c = i;
        Index lane = peel(c, lanes);
        partial[i] = sum_lane(lane, lanes, batch, length, [&](Index n, Index l) {
            T deviation = at(x, xs, n, c, l) - mean[c];
            return deviation * deviation;
        });
    }
}

// The gradient of batch normalisation's weight.
KERNEL sum_grad_times_normal(Index count, Index lanes, Index batch, Index length, const T* x,
                             Strides xs, const T* grad, Strides gs, const T* mean,
                             const T* inverse_std, T* partial) {
    FOR_EACH(i, count) {
        Index c = i;
        Index lane = peel(c, lanes);
        partial[i] = sum_lane(lane, lanes, batch, length, [&](Index n, Index l) {
            return at(grad, gs, n, c, l) * ((at(x, xs, n, c, l) - mean[c]) * inverse_std[c]);
        });
    }
}

KERNEL batch_norm(Index count, Index batch, Index length, const T* x, Strides xs, const T* mean,
                  const T* scale, const T* bias, T* y) {
    FOR_EACH(i, count) {
        Index c = i;
        Index l = peel(c, length);
        Index n = peel(c, batch);
        y[i] = (at(x, xs, n, c, l) - mean[c]) * scale[c] + bias[c];
    }
}

KERNEL batch_norm_grad(Index count, Index batch, Index length, const T* x, Strides xs,
                       const T* grad, Strides gs, const T* mean, const T* inverse_std,
                       const T* weight, const T* weight_grad, const T* bias_grad, T* x_grad) {
    FOR_EACH(i, count) {
        Index c = i;
        Index l = peel(c, length);
        Index n = peel(c, batch);
        T normal = (at(x, xs, n, c, l) - mean[c]) * inverse_std[c];
        T through_moments = (bias_grad[c] + normal * weight_grad[c]) / (T)(batch * length);
        x_grad[i] = (at(grad, gs, n, c, l) - through_moments) * (weight[c] * inverse_std[c]);
    }
}
