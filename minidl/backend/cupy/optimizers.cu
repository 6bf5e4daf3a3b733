// Optimiser steps for many parameters in one launch. An item is an element of one of them.

#define MOST_PARAMETERS 64  // as in launch.py. A kernel's arguments may take 4 KB

struct Parameters {
    T* arrays[4][MOST_PARAMETERS];  // the parameters, their gradients, and up to two buffers each
    long long ends[MOST_PARAMETERS];  // where each one's items end
};

// Sets p to the parameter that item i belongs to, and k to its element.
#define FIND(all, i, p, k)          \
    int p = 0;                      \
    while (i >= all.ends[p]) p++;   \
    Index k = i - (p ? all.ends[p - 1] : 0)

KERNEL sgd_step(Index count, Parameters all, T lr, T momentum, T weight) {
    FOR_EACH(i, count) {
        FIND(all, i, p, k);
        T velocity = all.arrays[2][p][k] * momentum + weight * all.arrays[1][p][k];
        all.arrays[2][p][k] = velocity;
        all.arrays[0][p][k] -= lr * velocity;
    }
}

// Each weight is 1 - beta.
KERNEL adam_step(Index count, Parameters all, T mean_weight, T square_weight, T step_size, T eps,
                 T decay) {
    FOR_EACH(i, count) {
        FIND(all, i, p, k);
        T grad = all.arrays[1][p][k], mean = all.arrays[2][p][k], square = all.arrays[3][p][k];
        all.arrays[2][p][k] = mean += mean_weight * (grad - mean);
        all.arrays[3][p][k] = square += square_weight * (grad * grad - square);
        all.arrays[0][p][k] = all.arrays[0][p][k] * decay - step_size * mean / (sqrt(square) + eps);
    }
}
