// im2col, col2im and pooling. Results are laid out channel by channel, as (C, N, *size), which is
// the order in which convolution's matrix product reads and writes them.

// The fields of window.py's Axis, in its order.
struct Axis {
    Index size, kernel, stride, dilation, before, windows;

    // Where element k of window o lies on the input.
    __device__ Index position(Index o, Index k) const { return o * stride + k * dilation - before; }
    __device__ bool holds(Index i) const { return 0 <= i && i < size; }

    // The windows whose span covers input position i.
    __device__ Index first_window(Index i) const {
        Index lowest_start = i + before - (kernel - 1) * dilation;
        return lowest_start <= 0 ? 0 : (lowest_start + stride - 1) / stride;
    }
    __device__ Index last_window(Index i) const {
        Index o = (i + before) / stride;
        return o < windows ? o : windows - 1;
    }

    // Which element of such a window lies on position i; -1 if i falls between dilated elements.
    __device__ Index element(Index o, Index i) const {
        Index offset = i + before - o * stride;
        if (dilation == 1) return offset;
        return offset % dilation ? -1 : offset / dilation;
    }
};

struct Window {
    Axis z, y, x;

    __device__ Index element_number(Index kz, Index ky, Index kx) const {
        return (kz * y.kernel + ky) * x.kernel + kx;
    }
};

__device__ inline Position peel(Index& rest, Index depth, Index height, Index width) {
    Position p;
    p.x = peel(rest, width);
    p.y = peel(rest, height);
    p.z = depth == 1 ? 0 : peel(rest, depth);
    return p;
}

// Calls visit(element number, input position) for each real pixel of window o, in row-major order.
template <typename Visit>
__device__ void for_elements_of(const Window& w, Position o, Visit visit) {
    for (Index kz = 0; kz < w.z.kernel; kz++)
        for (Index ky = 0; ky < w.y.kernel; ky++)
            for (Index kx = 0; kx < w.x.kernel; kx++) {
                Position p = {w.z.position(o.z, kz), w.y.position(o.y, ky), w.x.position(o.x, kx)};
                if (w.z.holds(p.z) && w.y.holds(p.y) && w.x.holds(p.x))
                    visit(w.element_number(kz, ky, kx), p);
            }
}

// Calls visit(element number, window) for each window that has an element on input position p.
template <typename Visit>
__device__ void for_windows_on(const Window& w, Position p, Visit visit) {
    Position first = {w.z.first_window(p.z), w.y.first_window(p.y), w.x.first_window(p.x)};
    Position last = {w.z.last_window(p.z), w.y.last_window(p.y), w.x.last_window(p.x)};
    Position o;
    for (o.z = first.z; o.z <= last.z; o.z++)
        for (o.y = first.y; o.y <= last.y; o.y++)
            for (o.x = first.x; o.x <= last.x; o.x++) {
                Index kz = w.z.element(o.z, p.z), ky = w.y.element(o.y, p.y), kx = w.x.element(o.x, p.x);
                if (kz >= 0 && ky >= 0 && kx >= 0) visit(w.element_number(kz, ky, kx), o);
            }
}

// One item is one window of one channel. cols is (C, K, N, *O).
KERNEL im2col(Index count, Index batch, Window w, const T* x, Strides xs, T pad_value, T* cols) {
    Index elements = w.z.kernel * w.y.kernel * w.x.kernel;
    Index columns = batch * w.z.windows * w.y.windows * w.x.windows;
    FOR_EACH(i, count) {
        Index c = i;
        Position o = peel(c, w.z.windows, w.y.windows, w.x.windows);
        Index n = peel(c, batch);
        const T* image = x + xs.of(n, c);
        Index target = c * elements * columns + (i - c * columns);
        for (Index kz = 0; kz < w.z.kernel; kz++)
            for (Index ky = 0; ky < w.y.kernel; ky++)
                for (Index kx = 0; kx < w.x.kernel; kx++, target += columns) {
                    Position p = {
                        w.z.position(o.z, kz), w.y.position(o.y, ky), w.x.position(o.x, kx)};
                    bool is_real = w.z.holds(p.z) && w.y.holds(p.y) && w.x.holds(p.x);
                    cols[target] = is_real ? image[xs.of(p)] : pad_value;
                }
    }
}

// With an element stride of zero, all of a window's elements hold one value. That is `spread`.
KERNEL col2im(Index count, Index batch, Window w, const T* cols, Strides cs, T* x) {
    FOR_EACH(i, count) {
        Index c = i;
        Position p = peel(c, w.z.size, w.y.size, w.x.size);
        Index n = peel(c, batch);
        const T* image = cols + cs.of(n, c);
        T total = 0;
        for_windows_on(w, p, [&](Index k, Position o) { total += image[k * cs.element + cs.of(o)]; });
        x[i] = total;
    }
}

KERNEL sum_pool(Index count, Index batch, Window w, const T* x, Strides xs, T* y) {
    FOR_EACH(i, count) {
        Index c = i;
        Position o = peel(c, w.z.windows, w.y.windows, w.x.windows);
        Index n = peel(c, batch);
        const T* image = x + xs.of(n, c);
        T total = 0;
        for_elements_of(w, o, [&](Index, Position p) { total += image[xs.of(p)]; });
        y[i] = total;
    }
}

// A bias and a ReLU keep the order of the values, so they can follow the maximum.
KERNEL max_pool(Index count, Index batch, Window w, const T* x, Strides xs, const T* bias,
                Index has_bias, Index has_relu, long long* argmax, T* y) {
    FOR_EACH(i, count) {
        Index c = i;
        Position o = peel(c, w.z.windows, w.y.windows, w.x.windows);
        Index n = peel(c, batch);
        const T* image = x + xs.of(n, c);
        T best = 0;
        Index best_offset = -1;
        for_elements_of(w, o, [&](Index k, Position p) {
            T value = image[xs.of(p)];
            bool is_first_nan = value != value && best == best;
            if (best_offset < 0 || value > best || is_first_nan) {
                best = value;
                best_offset = k;
            }
        });
        if (has_bias) best += bias[c];
        y[i] = has_relu && best <= 0 ? (T)0 : best;
        argmax[i] = best_offset;
    }
}

KERNEL max_pool_grad(Index count, Index batch, Window w, const T* grad, Strides gs,
                     const long long* argmax, Strides ws, T* x) {
    FOR_EACH(i, count) {
        Index c = i;
        Position p = peel(c, w.z.size, w.y.size, w.x.size);
        Index n = peel(c, batch);
        T total = 0;
        for_windows_on(w, p, [&](Index k, Position o) {
            if (argmax[ws.of(n, c) + ws.of(o)] == k) total += grad[gs.of(n, c) + gs.of(o)];
        });
        x[i] = total;
    }
}
