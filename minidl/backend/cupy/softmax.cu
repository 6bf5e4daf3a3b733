// Softmax over the rows of a dense (count, classes), with one thread for each row.

struct LogSoftmax {
    T top, log_total;

    __device__ LogSoftmax(const T* scores, Index classes) {
        top = scores[0];  // subtracted from every score, so that exp cannot overflow
        for (Index k = 1; k < classes; k++)
            if (scores[k] > top) top = scores[k];
        T total = 0;
        for (Index k = 0; k < classes; k++) total += exp(scores[k] - top);
        log_total = log(total);
    }

    __device__ T of(T score) const { return (score - top) - log_total; }
};

KERNEL log_softmax(Index count, Index classes, const T* scores, T* y) {
    FOR_EACH(row, count) {
        LogSoftmax log_probability(scores + row * classes, classes);
        for (Index i = row * classes; i < (row + 1) * classes; i++)
            y[i] = log_probability.of(scores[i]);
    }
}

KERNEL cross_entropy(Index count, Index classes, const T* scores, const T* targets, T* losses) {
    FOR_EACH(row, count) {
        LogSoftmax log_probability(scores + row * classes, classes);
        T loss = 0;
        // A class that is ruled out by a score of -inf costs nothing unless it is a target.
        for (Index i = row * classes; i < (row + 1) * classes; i++)
            if (targets[i] != 0) loss -= targets[i] * log_probability.of(scores[i]);
        losses[row] = loss;
    }
}

// `grad` has one number for each row, `grad_step` apart. For a mean loss that step is zero.
KERNEL cross_entropy_grad(Index count, Index classes, const T* scores, const T* targets,
                          const T* grad, Index grad_step, T* scores_grad) {
    FOR_EACH(row, count) {
        LogSoftmax log_probability(scores + row * classes, classes);
        T total = 0;  // with class weights, a row of targets need not sum to one
        for (Index i = row * classes; i < (row + 1) * classes; i++) total += targets[i];
        for (Index i = row * classes; i < (row + 1) * classes; i++) {
            T probability = exp(log_probability.of(scores[i]));
            scores_grad[i] = grad[row * grad_step] * (probability * total - targets[i]);
        }
    }
}
