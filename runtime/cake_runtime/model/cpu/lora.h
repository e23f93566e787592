// LoRA: adds `b @ (a @ x)` to each row, with the row's own adapter. Multiplying by `a` is called
// shrinking, and by `b` expanding.
//
// Both are stored as strips of LANES outputs, pair of inputs after pair, because a rank is narrower
// than a panel. Each output is a chain of multiply-adds over the even inputs plus one over the odd
// inputs, so a row's result does not depend on the other rows in the batch.
#pragma once
#include "scratch.h"

#define STRIP_ROWS 4
#define MOST_STRIPS 4
#define SHRINK_ROWS 16  // Rows per task.
#define PREFETCH_BYTES 2048

// One adapter's update to `outputs` of a matrix's outputs. Its rank is 0 if there is none.
struct update {
    const char *a, *b;
    int32_t rank, first, outputs;
};

struct lora {
    const struct update *updates;  // [adapters][projections]
    int32_t projections, inputs, outputs, kind;
    int32_t strips;  // The most that any `a` has.
};

struct lora_job {
    const struct lora *lora;
    const int32_t *adapters;  // For each row, counted from 1. A row with 0 is left alone.
    const float *x;
    int64_t stride;
    float *y, *shrunk;  // The second is [rows][projections][strips][LANES].
    int32_t rows, shrink_tasks;
    _Alignas(64) atomic_int unshrunk;  // The shrink tasks that have not finished.
};

INLINE int64_t strip_bytes(enum kind kind, int inputs) {
    return (int64_t)CEIL_DIV(inputs, 2) * 2 * LANES * width(kind);
}

// Prefetches into L1. On Zen 5, a burst of prefetches into L2 has almost no effect.
INLINE void prefetch(const char *from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(from + at, 0, 3);
}

// In BF16, a pair of inputs shares each 32-bit lane, as two vectors do in matmul.h.
INLINE vec strip_weights(enum kind kind, const char *strip, int64_t even, int odd) {
    if (kind != BF16) return load(kind, strip, (even + odd) * LANES);
    const uvec pair = *(const uvec *)(strip + even * LANES * width(kind));
    return (vec)(odd ? pair & 0xffff0000 : pair << 16);
}

typedef vec strip_sums[STRIP_ROWS][MOST_STRIPS];
#define EACH_STRIP UNROLL for (int s = 0; s < strips; s++) UNROLL for (int r = 0; r < rows; r++)

// Multiplies `rows` rows by `strips` strips. Both counts are compile-time constants.
INLINE void strip_tile(enum kind kind, int rows, int strips, int prefetches, const char *weights,
                       int inputs, const float *x, int64_t stride, strip_sums results) {
    const int64_t bytes = strip_bytes(kind, inputs);
    strip_sums even, odd;
    EACH_STRIP even[r][s] = odd[r][s] = splat(0);
    int64_t k = 0;
    for (; k + 1 < inputs; k += 2) {
        const int64_t ahead = k * LANES * width(kind) + PREFETCH_BYTES;
        if (prefetches && ahead < bytes) prefetch(weights + ahead, strip_bytes(kind, 2));
        EACH_STRIP {
            const char *strip = weights + s * bytes;
            const float *pair = x + r * stride + k;
            even[r][s] = fused(strip_weights(kind, strip, k, 0), splat(pair[0]), even[r][s]);
            odd[r][s] = fused(strip_weights(kind, strip, k, 1), splat(pair[1]), odd[r][s]);
        }
    }
    if (k < inputs) EACH_STRIP {
        const vec last = strip_weights(kind, weights + s * bytes, k, 0);
        even[r][s] = fused(last, splat(x[r * stride + k]), even[r][s]);
    }
    EACH_STRIP results[r][s] = even[r][s] + odd[r][s];
}

// Calls an inlined function with a float kind and a tile's height as constants.
#define WITH_HEIGHT(function, kind, rows, ...) \
    (rows == 1 ? function(kind, 1, __VA_ARGS__) : function(kind, STRIP_ROWS, __VA_ARGS__))
#define SPECIALIZED(function, kind, ...)                        \
    (kind == BF16  ? WITH_HEIGHT(function, BF16, __VA_ARGS__)   \
     : kind == F16 ? WITH_HEIGHT(function, F16, __VA_ARGS__)    \
                   : WITH_HEIGHT(function, F32, __VA_ARGS__))

// STRIP_ROWS if that many rows from `row` on have one adapter, and otherwise 1.
static int tile_height(const struct lora_job *j, int row, int end) {
    for (int r = row + 1; r < row + STRIP_ROWS; r++)
        if (r == end || j->adapters[r] != j->adapters[row]) return 1;
    return STRIP_ROWS;
}

static const struct update *update_of(const struct lora_job *j, int row, int projection) {
    static const struct update none;
    const int adapter = j->adapters[row];
    return adapter ? &j->lora->updates[(adapter - 1) * j->lora->projections + projection] : &none;
}

static float *shrunk_of(const struct lora_job *j, int64_t row, int projection) {
    return j->shrunk + (row * j->lora->projections + projection) * j->lora->strips * LANES;
}

static void shrink_task(const void *job, int task) {
    struct lora_job *j = (struct lora_job *)job;
    const struct lora l = *j->lora;
    const int strip = task % l.strips, projection = task / l.strips % l.projections;
    const int first = task / l.strips / l.projections * SHRINK_ROWS;
    const int end = MIN(first + SHRINK_ROWS, j->rows);
    for (int row = first, rows; row < end; row += rows) {
        rows = tile_height(j, row, end);
        const struct update *u = update_of(j, row, projection);
        if (strip * LANES >= u->rank) continue;
        const char *weights = u->a + strip * strip_bytes(l.kind, l.inputs);
        if (row == first) prefetch(weights, MIN(PREFETCH_BYTES, strip_bytes(l.kind, l.inputs)));
        const float *x = j->x + row * j->stride;
        strip_sums sums;
        SPECIALIZED(strip_tile, l.kind, rows, 1, 1, weights, l.inputs, x, j->stride, sums);
        for (int r = 0; r < rows; r++)
            ((vec *)shrunk_of(j, row + r, projection))[strip] = sums[r][0];
    }
    if (--j->unshrunk == 0) wake_sleepers();
}

// Adds one update's outputs from `low` to `high`. The lanes around them may be another task's.
INLINE void expand_rows(enum kind kind, int rows, const struct lora l, const struct update u,
                        const float *shrunk, int low, int high, float *y) {
    const int strips = rows == 1 ? MOST_STRIPS : LANES == 16 ? 2 : 1;
    const int64_t stride = l.projections * l.strips * LANES;
    for (int out = low / LANES * LANES; out < high;) {
        const char *weights = u.b + out / LANES * strip_bytes(kind, u.rank);
        strip_sums sums;
        if (out >= low && out + strips * LANES <= high) {
            strip_tile(kind, rows, strips, 0, weights, u.rank, shrunk, stride, sums);
            EACH_STRIP ((vec *)(y + r * l.outputs + out))[s] += sums[r][s];
            out += strips * LANES;
        } else {
            strip_tile(kind, rows, 1, 0, weights, u.rank, shrunk, stride, sums);
            for (int r = 0; r < rows; r++)
                for (int i = MAX(low - out, 0); i < MIN(high - out, LANES); i++)
                    y[r * l.outputs + out + i] += sums[r][0][i];
            out += LANES;
        }
    }
}

// A band's share of `b` is too short a run for the processor to fetch ahead by itself. This
// must be inlined, because gcc drops calls to a function that only prefetches.
INLINE void prefetch_expansion(const struct lora_job *j, int row, int from, int to) {
    for (int projection = 0; projection < j->lora->projections; projection++) {
        const struct update u = *update_of(j, row, projection);
        const int64_t bytes = strip_bytes(j->lora->kind, u.rank);
        const int low = MAX(from - u.first, 0) / LANES, high = MIN(to - u.first, u.outputs);
        if (u.rank) prefetch(u.b + low * bytes, (CEIL_DIV(high, LANES) - low) * bytes);
    }
}

// Adds the updates to the outputs from `from` to `to` of some rows. Every shrink task must have
// been claimed, so that the wait is short and cannot be for this thread itself.
static void expand(struct lora_job *j, int row, int end, int from, int to) {
    const struct lora l = *j->lora;
    wait_until(&j->unshrunk, NONE);
    for (int rows; row < end; row += rows) {
        rows = tile_height(j, row, end);
        for (int projection = 0; projection < l.projections; projection++) {
            const struct update u = *update_of(j, row, projection);
            const int low = MAX(from - u.first, 0), high = MIN(to - u.first, u.outputs);
            if (!u.rank || low >= high) continue;
            const float *shrunk = shrunk_of(j, row, projection);
            float *y = j->y + (int64_t)row * l.outputs + u.first;
            SPECIALIZED(expand_rows, l.kind, rows, l, u, shrunk, low, high, y);
        }
    }
}

static void begin_lora(struct lora_job *j, const struct lora *lora, const int32_t *adapters,
                       const float *x, int64_t stride, int rows, float *y) {
    const int strips = lora->projections * lora->strips;
    const int tasks = CEIL_DIV(rows, SHRINK_ROWS) * strips;
    float *shrunk = scratch_floats(SHRUNK, rows, strips * LANES);
    *j = (struct lora_job){lora, adapters, x, stride, y, shrunk, rows, tasks, tasks};
}

#define EXPAND_OUTPUTS 1024  // Outputs per task, where there is no matmul to share tasks with.

static void lora_task(const void *job, int task) {
    struct lora_job *j = (struct lora_job *)job;
    const int parts = CEIL_DIV(j->lora->outputs, EXPAND_OUTPUTS);
    const int row = task / parts * SHRINK_ROWS, out = task % parts * EXPAND_OUTPUTS;
    if (row >= j->rows) shrink_task(j, task - CEIL_DIV(j->rows, SHRINK_ROWS) * parts);
    else expand(j, row, MIN(row + SHRINK_ROWS, j->rows), out, out + EXPAND_OUTPUTS);
}

// Adds the updates to the finished outputs `y` of a matmul.
static void add_lora(const struct lora *lora, const int32_t *adapters, const float *x, int rows,
                     float *y) {
    struct lora_job job;
    begin_lora(&job, lora, adapters, x, lora->inputs, rows, y);
    const int tasks = CEIL_DIV(rows, SHRINK_ROWS) * CEIL_DIV(lora->outputs, EXPAND_OUTPUTS);
    parallel(lora_task, &job, tasks + job.shrink_tasks);
}
