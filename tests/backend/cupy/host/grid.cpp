// Runs a kernel's grid on one x86-64 core, block by block.
//
// In a kernel with barriers each thread is a coroutine, which runs until it has to wait. So a thread
// that reads without a barrier finds the work of the later threads not yet done.

#include <cstdint>

struct Triple {
    unsigned x, y, z;
};
using Kernel = void (*)(void** arguments);
enum State { READY, AT_BLOCK_BARRIER, AT_WARP_BARRIER, DONE };

constexpr int MOST_THREADS = 1024, SAVED_REGISTERS = 6;
constexpr int STACK_WORDS = 8200;  // no power of two, or all stacks would share a cache line

#pragma GCC visibility push(default)
extern "C" {

Triple threadIdx, blockIdx, blockDim, gridDim;
char shuffled[MOST_THREADS][16];  // what each thread offers to its warp

// Saves the registers that a callee must keep, and goes on with another stack. `swapcontext` would
// do, but makes a system call each time.
void switch_stack(void** ours, void* theirs);
asm(R"(
    .text
    .globl switch_stack
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

static struct Thread {
    alignas(16) void* stack[STACK_WORDS];
    void* top;
    State state;
} threads[MOST_THREADS], *current;
static void* scheduler;
static Kernel kernel;
static void** arguments;

static void pause_as(State state) {
    current->state = state;
    switch_stack(&current->top, scheduler);
}

void wait_for_block() { pause_as(AT_BLOCK_BARRIER); }
void wait_for_warp() { pause_as(AT_WARP_BARRIER); }

static void thread_main() {
    kernel(arguments);
    pause_as(DONE);
}

static Triple position(uint64_t number, Triple size) {
    return {unsigned(number % size.x), unsigned(number / size.x % size.y),
            unsigned(number / size.x / size.y)};
}

// Lets the threads that wait at `barrier` go on. Returns whether there were any.
static bool release(State barrier, int count) {
    bool any = false;
    for (Thread* thread = threads; thread < threads + count; thread++)
        if (thread->state == barrier) thread->state = READY, any = true;
    return any;
}

static void run_block(const Triple* indices, int count, bool is_descending) {
    for (Thread* thread = threads; thread < threads + count; thread++) {
        void** start = thread->stack + STACK_WORDS - 2;  // aligned as after a call
        *start = (void*)thread_main;                     // where `switch_stack` returns to
        thread->top = start - SAVED_REGISTERS;
        thread->state = READY;
    }
    do {
        for (int turn = 0; turn < count; turn++) {
            int number = is_descending ? count - 1 - turn : turn;
            current = threads + number;
            threadIdx = indices[number];
            if (current->state == READY) switch_stack(&scheduler, current->top);
        }
    } while (release(AT_WARP_BARRIER, count) || release(AT_BLOCK_BARRIER, count));
}

void run_grid(Kernel entry, void** values, const Triple* shape, int has_barriers, int is_descending,
              int only_the_last_block) {
    kernel = entry, arguments = values, gridDim = shape[0], blockDim = shape[1];
    int count = blockDim.x * blockDim.y * blockDim.z;
    Triple indices[MOST_THREADS];
    for (int number = 0; number < count; number++) indices[number] = position(number, blockDim);

    uint64_t blocks = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
    uint64_t first = only_the_last_block ? blocks - 1 : 0;
    for (uint64_t turn = 0; turn < blocks - first; turn++) {
        blockIdx = position(is_descending ? blocks - 1 - turn : first + turn, gridDim);
        if (has_barriers) {
            run_block(indices, count, is_descending);
            continue;
        }
        for (int turn = 0; turn < count; turn++) {
            threadIdx = indices[is_descending ? count - 1 - turn : turn];
            kernel(arguments);
        }
    }
}

// Takes the place of CuPy's `launchKernel`, and calls `launch` of kernels.py.
void* python_launch;
void* PyObject_CallFunction(void* function, const char* format, ...);
void* launch_kernel(intptr_t number, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                    unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                    intptr_t stream, intptr_t values) {
    return PyObject_CallFunction(python_launch, "n(III)(III)In", number, grid_x, grid_y, grid_z,
                                 block_x, block_y, block_z, shared_bytes, values);
}
}
