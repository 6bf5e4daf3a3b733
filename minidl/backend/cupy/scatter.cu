// Adds values[i] at total[targets[i]] without atomics, whose order of addition would vary.
// `order` sorts the targets, so equal ones form a run. The thread at a run's start adds it up.

KERNEL add_runs(Index count, const T* values, const long long* targets,
                const long long* order, T* total) {
    FOR_EACH(i, count) {
        Index target = targets[order[i]];
        if (i > 0 && targets[order[i - 1]] == target) continue;
        double sum = 0;  // a long float sum drifts
        for (Index j = i; j < count && targets[order[j]] == target; j++) sum += values[order[j]];
        total[target] = sum;
    }
}
