// What all the kernels share. launch.py puts this, and the types `T` and `Index`, in front of
// each file. An Index has 32 bits where that is enough, since 64 take twice the registers.
//
// Each thread computes whole elements of the result by gathering what they need. No two threads write
// to one place and every sum has a fixed order, so results repeat exactly.

#define KERNEL extern "C" __global__ void

// Shares out the items 0 to count - 1 among the threads.
#define FOR_EACH(i, count)                                             \
    for (Index i = (Index)blockIdx.x * blockDim.x + threadIdx.x; i < (count); \
         i += (Index)gridDim.x * blockDim.x)

struct Position {
    Index z, y, x;
};

// An input's strides, in elements. Inputs may have any; results are dense.
struct Strides {
    Index image, channel, element, z, y, x;

    __device__ Index of(Index n, Index c) const { return n * image + c * channel; }
    __device__ Index of(Position p) const { return p.z * z + p.y * y + p.x * x; }
};

// Takes the last axis, of length `size`, off the flat index `rest`, and returns the index on it.
__device__ inline Index peel(Index& rest, Index size) {
    Index others = rest / size;
    Index last = rest - others * size;
    rest = others;
    return last;
}
