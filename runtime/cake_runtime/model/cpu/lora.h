// LoRA: adds `b @ (a @ x)` to each row, with the row's own adapter. Multiplying by `a` is called
// shrinking, and by `b` expanding.
//
// Both are stored as strips of LANES outputs, pair of inputs after pair, because a rank is narrower
// than a panel. Each output is a chain of multiply-adds over the even inputs plus one over the odd
// inputs, so a row's result does not depend on the other rows in the batch.
#pragma once
#include "scratch.h"

#define STRIP_ROWS 4
#define SHRINK_ROWS 16       // Rows per task.
#define STRIP_PREFETCH 8192  // As many bytes as a matmul has on their way, over its four panels.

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

INLINE void prefetch(const char *from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(from + at, 0, 2);
}

// In BF16, a pair of inputs shares each 32-bit lane, as two vectors do in matmul.h.
INLINE vec strip_weights(enum kind kind, const char *strip, int64_t even, int odd) {
    if (kind != BF16) return load(kind, strip, (even + odd) * LANES);
    const uvec pair = *(const uvec *)(strip + even * LANES * width(kind));
    return (vec)(odd ? pair & 0xffff0000 : pair << 16);
}

INLINE void strip_tile(enum kind kind, int rows, const char *strip, int inputs, const float *x,
                       int64_t stride, vec *results) {
    vec sums[STRIP_ROWS][2];
    UNROLL for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    int64_t k = 0;
    for (; k + 1 < inputs; k += 2) {
        const int64_t ahead = k * LANES * width(kind) + STRIP_PREFETCH;
        if (ahead < strip_bytes(kind, inputs)) __builtin_prefetch(strip + ahead, 0, 2);
        UNROLL for (int odd = 0; odd < 2; odd++) {
            const vec w = strip_weights(kind, strip, k, odd);
            UNROLL for (int r = 0; r < rows; r++)
                sums[r][odd] = fused(w, splat(x[r * stride + k + odd]), sums[r][odd]);
        }
    }
    if (k < inputs) UNROLL for (int r = 0; r < rows; r++)
        sums[r][0] = fused(strip_weights(kind, strip, k, 0), splat(x[r * stride + k]), sums[r][0]);
    UNROLL for (int r = 0; r < rows; r++) results[r] = sums[r][0] + sums[r][1];
}

// Multiplies 1 or STRIP_ROWS rows by a strip.
INLINE void multiply_strip(enum kind kind, int rows, const char *strip, int inputs, const float *x,
                           int64_t stride, vec *results) {
#define STRIP_OF(kind)                                                         \
    rows == 1 ? strip_tile(kind, 1, strip, inputs, x, stride, results)         \
              : strip_tile(kind, STRIP_ROWS, strip, inputs, x, stride, results)
    if (kind == BF16) STRIP_OF(BF16);
    else if (kind == F16) STRIP_OF(F16);
    else STRIP_OF(F32);
}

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
        if (row == first) prefetch(weights, MIN(STRIP_PREFETCH, strip_bytes(l.kind, l.inputs)));
        vec sums[STRIP_ROWS];
        multiply_strip(l.kind, rows, weights, l.inputs, j->x + row * j->stride, j->stride, sums);
        for (int r = 0; r < rows; r++) ((vec *)shrunk_of(j, row + r, projection))[strip] = sums[r];
    }
    if (--j->unshrunk == 0) wake_sleepers();
}

// Adds only the lanes from `from` to `to`, because the others may belong to another task.
INLINE void add_lanes(float *y, vec sum, int from, int to) {
    if (from <= 0 && to >= LANES) *(vec *)y += sum;
    else for (int i = MAX(from, 0); i < MIN(to, LANES); i++) y[i] += sum[i];
}

// A band's share of `b` is too short a run for the processor to fetch ahead by itself.
static void prefetch_expansion(const struct lora_job *j, int row, int from, int to) {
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
    const int64_t stride = l.projections * l.strips * LANES;
    wait_until(&j->unshrunk, NONE);
    for (int rows; row < end; row += rows) {
        rows = tile_height(j, row, end);
        for (int projection = 0; projection < l.projections; projection++) {
            const struct update u = *update_of(j, row, projection);
            const int low = MAX(from - u.first, 0), high = MIN(to - u.first, u.outputs);
            if (!u.rank || low >= high) continue;
            const float *shrunk = shrunk_of(j, row, projection);
            for (int out = low / LANES * LANES; out < high; out += LANES) {
                const char *weights = u.b + out / LANES * strip_bytes(l.kind, u.rank);
                float *y = j->y + (int64_t)row * l.outputs + u.first + out;
                vec sums[STRIP_ROWS];
                multiply_strip(l.kind, rows, weights, u.rank, shrunk, stride, sums);
                for (int r = 0; r < rows; r++)
                    add_lanes(y + r * l.outputs, sums[r], low - out, high - out);
            }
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
