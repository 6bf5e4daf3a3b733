// Just enough of CUDA for g++ to build the kernels, and a launch that runs one thread at a time.

#define __global__
#define __device__

// The threads run in order. That suits a barrier after which only a block's last thread goes on.
#define __shared__ static thread_local
inline void __syncthreads() {}

static thread_local struct { unsigned x; } blockIdx, threadIdx, blockDim, gridDim;

#define MATH(name)                                               \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
MATH(exp) MATH(log) MATH(sqrt) MATH(erf)

template <int... I> struct Numbers {};

// As in cuLaunchKernel, `arguments` points at the bytes of each argument.
template <typename... Parameters, int... I>
void run_grid(void (*kernel)(Parameters...), Numbers<I...>, unsigned first_block, unsigned blocks,
              unsigned threads, void** arguments) {
    gridDim.x = blocks;
    blockDim.x = threads;
    for (blockIdx.x = first_block; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            kernel(*(Parameters*)arguments[I]...);
}
