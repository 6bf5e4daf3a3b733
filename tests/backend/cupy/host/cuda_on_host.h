// What CUDA adds to C++, as far as CuPy's kernels and ours use it. grid.cpp has the threads.

#include <math.h>

#include <cassert>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#include <cuda_fp16.h>
#undef __shared__
#define __shared__ static  // one block runs at a time
#undef __constant__
#define __constant__ static
#undef __launch_bounds__
#define __launch_bounds__(...)

// Threads

struct Triple {
    unsigned x, y, z;
};
extern "C" {
extern Triple threadIdx, blockIdx, blockDim, gridDim;
extern char shuffled[][16];
void wait_for_block();
void wait_for_warp();
}
constexpr int warpSize = 32;

inline void __syncthreads() { wait_for_block(); }
inline void __syncwarp(unsigned mask = 0) { wait_for_warp(); }

// The `value` of thread `lane` in this warp, or our own if there is no such lane.
template <class T> T from_lane(T value, int lane) {
    memcpy(shuffled[threadIdx.x], &value, sizeof value);
    wait_for_warp();
    if (0 <= lane && lane < warpSize)
        memcpy(&value, shuffled[threadIdx.x / warpSize * warpSize + lane], sizeof value);
    wait_for_warp();
    return value;
}
inline int own_lane() { return threadIdx.x % warpSize; }

template <class T> T __shfl_sync(unsigned, T value, int lane, int width = warpSize) {
    return from_lane(value, own_lane() / width * width + (lane & (width - 1)));
}
template <class T> T __shfl_xor_sync(unsigned, T value, int bits, int = warpSize) {
    return from_lane(value, own_lane() ^ bits);
}
template <class T> T __shfl_up_sync(unsigned, T value, int distance, int = warpSize) {
    return from_lane(value, own_lane() - distance);
}
template <class T> T __shfl_down_sync(unsigned, T value, int distance, int = warpSize) {
    return from_lane(value, own_lane() + distance);
}

// No thread is ever interrupted, so everything is atomic.
template <class T, class U> T atomicAdd(T* place, U value) {
    return std::exchange(*place, *place + value);
}
template <class T, class U, class V> T atomicCAS(T* place, U expected, V value) {
    return *place == T(expected) ? std::exchange(*place, value) : *place;
}

// Arithmetic

template <class A, class B>
using Common = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>,
                                std::common_type<A, B>>;

// As CUDA's, these pass over a NaN.
template <class A, class B> typename Common<A, B>::type max(A a, B b) {
    return a > b || b != b ? a : b;
}
template <class A, class B> typename Common<A, B>::type min(A a, B b) {
    return a < b || b != b ? a : b;
}

template <class To, class From> To same_bits(From value) { return __builtin_bit_cast(To, value); }
inline float __int_as_float(int x) { return same_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline int __float_as_int(float x) { return same_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }
inline long long __double_as_longlong(double x) { return same_bits<long long>(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) {
    return __longlong_as_double((long long)high << 32 | unsigned(low));
}
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }

// Entry points. CUDA hands a kernel a pointer to each of its arguments.

template <class... Parameter, size_t... i>
void call(void (*kernel)(Parameter...), void** arguments, std::index_sequence<i...>) {
    kernel(*(Parameter*)arguments[i]...);
}
template <class... Parameter> void call(void (*kernel)(Parameter...), void** arguments) {
    call(kernel, arguments, std::index_sequence_for<Parameter...>{});
}

// Writes a type as NumPy would, with a star for a pointer: "*f4 ".
template <class T> char* write_type(char* text) {
    using Item = std::remove_cv_t<std::remove_pointer_t<T>>;
    char kind = std::is_floating_point_v<Item> ? 'f'
                : std::is_same_v<Item, bool>   ? 'b'
                : std::is_signed_v<Item>       ? 'i'
                : std::is_unsigned_v<Item>     ? 'u'
                                               : 'V';
    const char* star = std::is_pointer_v<T> ? "*" : "";
    return text + __builtin_sprintf(text, "%s%c%zu ", star, kind, sizeof(Item));
}
template <class... Parameter> const char* types_of(void (*)(Parameter...)) {
    static char text[16 * sizeof...(Parameter) + 1];
    char* end = text;
    ((end = write_type<Parameter>(end)), ...);
    return text;
}

#define VISIBLE extern "C" __attribute__((visibility("default")))
#define EXPORT(number, ...)                                                          \
    VISIBLE void run_##number(void** arguments) { call(&__VA_ARGS__, arguments); } \
    VISIBLE const char* parameters_##number() { return types_of(&__VA_ARGS__); }
