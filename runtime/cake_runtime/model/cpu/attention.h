// Paged attention over the KV cache.
//
// In a block, one head's keys are stored [key_dim][BLOCK] and its values [BLOCK][value_dim], so
// that both matmuls run along vectors. As in matmul.h, a row's result does not depend on its tile.
// A latent cache stores each vector once, as [BLOCK][key_dim]. In INT8, one head's scales are [BLOCK].
#pragma once
#include <math.h>

#include "pool.h"
#include "vector.h"

#define BLOCK 16
#define BLOCK_VECS (BLOCK / LANES)
#define QUERY_ROWS 6
#define MAX_VALUE_DIM 512  // A value head's size must also be a multiple of BLOCK.

// One chunk: its first row, its length, its first position and where its block table starts.
struct span { int32_t row, rows, position, table_offset; };

// Mirrors `ForwardBatch` in forward_batch.py.
struct forward_batch {
    const int32_t *tokens, *positions, *slot_mapping, *sample_rows;
    const struct span *spans;
    const int32_t *block_tables, *long_rope, *window_slot_mapping;
    const struct span *window_spans;
    const int32_t *adapters, *rope_positions, *last_keys, *image_rows;  // Each may be null.
    const float *image_features;  // [image_depth][images][hidden], where `images` counts rows.
    float *hidden, *logits;
    int32_t rows, samples, spans_count, image_depth, images;
};

// One layer's KV cache and attention settings. See `attend` in model/attention.py.
struct attention {
    char *keys, *values;
    float *key_scales, *value_scales;  // Null unless the kind is INT8.
    const float *sinks;                // May be null.
    int32_t heads, kv_heads, key_dim, value_dim, window, kind;
    int32_t windowed, chunked, latent;  // `windowed` selects the batch's window tables.
    int32_t causal;                     // Whether it ignores the batch's `last_keys`.
    float scale, soft_cap;  // A soft cap of 0 means no cap.
};

struct attention_job {
    const struct attention *attention;
    const struct forward_batch *batch;
    const float *queries;
    int64_t query_stride;
    float *output;
    const int32_t *first_tiles;  // The index of each span's first tile, then the total.
};

// Up to QUERY_ROWS pairs of a token and a query head, which share one KV head of one request.
struct queries {
    const float *q[QUERY_ROWS];
    float *out[QUERY_ROWS];
    int position[QUERY_ROWS], last_key[QUERY_ROWS], head[QUERY_ROWS];
    const int32_t *block_table;
    int kv_head;
};

// Turns one block's scores into softmax weights, and rescales the sums of the earlier blocks.
static void online_softmax(const struct attention *a, float *scores, int first, int position,
                           int last_key, float *top, vec *total, float *out) {
    const int window = a->chunked ? position % a->window + 1 : a->window;
    vec masked[BLOCK_VECS];
    ivec above = {0};
    UNROLL for (int v = 0; v < BLOCK_VECS; v++) {
        ivec back;
        UNROLL for (int i = 0; i < LANES; i++) back[i] = -(v * LANES + i);
        back += position - first;
        vec score = ((vec *)scores)[v] * a->scale;
        if (a->soft_cap) score = soft_cap(score, a->soft_cap);
        const ivec visible = (back >= position - last_key) & (back < window);
        masked[v] = choose(visible, score, splat(-INFINITY));
        above |= masked[v] > *top;
    }
    if (memcmp(&above, &(ivec){0}, sizeof above)) {
        float highest = *top;
        for (int i = 0; i < BLOCK; i++) highest = MAX(masked[i / LANES][i % LANES], highest);
        const vec rescale = exponential(splat(*top - highest));
        for (int d = 0; d < a->value_dim; d += LANES) *(vec *)(out + d) *= rescale;
        *total *= rescale;
        *top = highest;
    }
    UNROLL for (int v = 0; v < BLOCK_VECS; v++)
        *total += ((vec *)scores)[v] = exponential(masked[v] - *top);
}

INLINE vec load_kv(enum kind kind, const char *array, int64_t at) {
    return kind == INT8 ? __builtin_convertvector(__builtin_convertvector(widen(array + at), ivec), vec)
                        : load(kind, array, at);
}

INLINE void score_keys(enum kind kind, int rows, const struct attention *a, const struct queries *t,
                       const char *keys, int64_t ahead, float scores[QUERY_ROWS][BLOCK]) {
    const int64_t line = BLOCK * width(kind);
    const char *next_keys = a->keys + ahead * line * a->key_dim;
    const char *next_values = a->values + ahead * line * a->value_dim;
    vec sums[QUERY_ROWS][BLOCK_VECS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < BLOCK_VECS; v++)
        sums[r][v] = splat(0);
    for (int d = 0; d < a->key_dim; d++) {
        __builtin_prefetch(next_keys + d * line);
        __builtin_prefetch(next_values + d * line);
        vec key[BLOCK_VECS];
        UNROLL for (int v = 0; v < BLOCK_VECS; v++)
            key[v] = load_kv(kind, keys, d * BLOCK + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < BLOCK_VECS; v++)
            sums[r][v] = fused(key[v], splat(t->q[r][d]), sums[r][v]);
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < BLOCK_VECS; v++)
        ((vec *)scores[r])[v] = sums[r][v];
}

INLINE void score_latents(enum kind kind, int rows, const struct attention *a,
                          const struct queries *t, const char *keys, int written,
                          float scores[QUERY_ROWS][BLOCK]) {
    const int dim = a->key_dim, whole = dim / LANES * LANES, size = width(kind);
    memset(scores, 0, rows * BLOCK * sizeof(float));
    for (int i = 0; i < written; i++, keys += dim * size) {
        vec sums[QUERY_ROWS];
        UNROLL for (int r = 0; r < rows; r++) sums[r] = splat(0);
        for (int d = 0; d < whole; d += LANES) {
            const vec key = load_kv(kind, keys, d);
            UNROLL for (int r = 0; r < rows; r++)
                sums[r] = fused(key, load(F32, t->q[r], d), sums[r]);
        }
        if (whole < dim) {
            char rest[sizeof(vec)] = {0};
            const vec key = load_kv(kind, memcpy(rest, keys + whole * size, (dim - whole) * size), 0);
            for (int r = 0; r < rows; r++)
                sums[r] = fused(key, load_some(t->q[r] + whole, dim - whole, 0), sums[r]);
        }
        UNROLL for (int r = 0; r < rows; r++) scores[r][i] = lane_sum(sums[r]);
    }
}

// Slots that are not written yet have scales of NaN, so they are left out.
static void apply_scales(const float *scales, int rows, int written, float scores[][BLOCK]) {
    for (int r = 0; r < rows; r++) for (int i = 0; i < written; i++) scores[r][i] *= scales[i];
}

INLINE void attend_rows(enum kind kind, int rows, const struct attention *a,
                        const struct queries *t) {
    const int key_dim = a->key_dim, dim = a->value_dim, last = t->last_key[rows - 1];
    const int oldest = MAX(0, t->position[0] + 1 - a->window);
    const int64_t line = BLOCK * width(kind), value_stride = a->latent ? key_dim : dim;
    float top[QUERY_ROWS], scores[QUERY_ROWS][BLOCK], out[QUERY_ROWS][MAX_VALUE_DIM];
    vec total[QUERY_ROWS];
    for (int r = 0; r < rows; r++) {
        top[r] = a->sinks ? a->sinks[t->head[r]] : -3e38f;
        total[r] = (vec){a->sinks ? 1 : 0};
        memset(out[r], 0, dim * sizeof(float));
    }
    for (int first = oldest / BLOCK * BLOCK; first <= last; first += BLOCK) {
        const int64_t at = (int64_t)t->block_table[first / BLOCK] * a->kv_heads + t->kv_head;
        const int64_t next = t->block_table[MIN(first + BLOCK, last) / BLOCK];
        const char *keys = a->keys + at * line * key_dim;
        const char *values = a->values + at * line * value_stride;
        const int written = MIN(BLOCK, last + 1 - first);  // Later slots are uninitialised.
        if (a->latent) score_latents(kind, rows, a, t, keys, written, scores);
        else score_keys(kind, rows, a, t, keys, next * a->kv_heads + t->kv_head, scores);
        if (kind == INT8) apply_scales(a->key_scales + at * BLOCK, rows, written, scores);
        UNROLL for (int r = 0; r < rows; r++)
            online_softmax(a, scores[r], first, t->position[r], t->last_key[r], &top[r], &total[r],
                           out[r]);
        if (kind == INT8) apply_scales(a->value_scales + at * BLOCK, rows, written, scores);

        vec sums[QUERY_ROWS][BLOCK_VECS];
        for (int d = 0; d < dim; d += BLOCK) {
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < BLOCK_VECS; v++)
                sums[r][v] = ((vec *)(out[r] + d))[v];
            for (int i = 0; i < written; i++) {
                vec value[BLOCK_VECS];
                UNROLL for (int v = 0; v < BLOCK_VECS; v++)
                    value[v] = load_kv(kind, values, i * value_stride + d + v * LANES);
                UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < BLOCK_VECS; v++)
                    sums[r][v] = fused(value[v], splat(scores[r][i]), sums[r][v]);
            }
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < BLOCK_VECS; v++)
                ((vec *)(out[r] + d))[v] = sums[r][v];
        }
    }
    for (int r = 0; r < rows; r++) {
        const float inverse = 1 / lane_sum(total[r]);
        for (int d = 0; d < dim; d++) t->out[r][d] = out[r][d] * inverse;
    }
}

INLINE void attend_of(enum kind kind, int rows, const struct attention *a,
                      const struct queries *t) {
    switch (rows) {
    case 1: return attend_rows(kind, 1, a, t);
    case 2: return attend_rows(kind, 2, a, t);
    case 3: return attend_rows(kind, 3, a, t);
    case 4: return attend_rows(kind, 4, a, t);
    case 5: return attend_rows(kind, 5, a, t);
    default: return attend_rows(kind, QUERY_ROWS, a, t);
    }
}

static void attention_task(const void *job, int task) {
    const struct attention_job *j = job;
    const struct attention *a = j->attention;
    const int tiles = j->first_tiles[j->batch->spans_count], tile = task % tiles;
    const int group = a->heads / a->kv_heads;
    const int index = range_of(j->first_tiles, j->batch->spans_count, tile);
    const struct span *span = (a->windowed ? j->batch->window_spans : j->batch->spans) + index;
    const int first = (tile - j->first_tiles[index]) * QUERY_ROWS;
    const int rows = MIN(QUERY_ROWS, span->rows * group - first);
    const int32_t *last_keys = a->causal ? NULL : j->batch->last_keys;

    struct queries t = {.block_table = j->batch->block_tables + span->table_offset,
                        .kv_head = task / tiles};
    for (int r = 0; r < rows; r++) {
        const int64_t token = (first + r) / group, head = t.kv_head * group + (first + r) % group;
        t.q[r] = j->queries + (span->row + token) * j->query_stride + head * a->key_dim;
        t.out[r] = j->output + ((span->row + token) * a->heads + head) * a->value_dim;
        t.position[r] = span->position + token;
        t.last_key[r] = last_keys ? last_keys[span->row + token] : t.position[r];
        t.head[r] = head;
    }
    switch (a->kind) {
    case F16: return attend_of(F16, rows, a, &t);
    case BF16: return attend_of(BF16, rows, a, &t);
    case INT8: return attend_of(INT8, rows, a, &t);
    default: return attend_of(F32, rows, a, &t);
    }
}

// The batch's keys and values must already be in the KV cache.
static void attend(const struct attention *a, const struct forward_batch *batch,
                   const float *queries, int64_t query_stride, float *output) {
    const int spans = batch->spans_count, group = a->heads / a->kv_heads;
    int32_t first_tiles[spans + 1];
    first_tiles[0] = 0;
    for (int i = 0; i < spans; i++)
        first_tiles[i + 1] = first_tiles[i] + CEIL_DIV(batch->spans[i].rows * group, QUERY_ROWS);
    const struct attention_job job = {a, batch, queries, query_stride, output, first_tiles};
    parallel(attention_task, &job, first_tiles[spans] * a->kv_heads);
}

// Stores one head's vector, `stride` apart. In INT8 it is rounded as by `to_int8` in kv_cache.py.
INLINE void store_vector(enum kind kind, char *array, int64_t at, int stride, const float *x,
                         int dim, float *scales, int64_t scale_at) {
    if (kind != INT8) {
        for (int d = 0; d < dim; d++) store_one(kind, array, at + d * stride, x[d]);
        return;
    }
    // Magnitudes are compared as integers, where NaN is the largest, so that it reaches the result.
    union { float f; int32_t i; } largest = {1e-30f};
    for (int d = 0; d < dim; d++) largest.i = MAX(largest.i, ((const int32_t *)x)[d] & INT32_MAX);
    const float scale = scales[scale_at] = largest.f / 127;
    for (int d = 0; d < dim; d++) ((int8_t *)array)[at + d * stride] = lrintf(x[d] / scale);
}

INLINE void store_kv_of(enum kind kind, const struct attention a, int slot, const float *keys,
                        const float *values) {
    for (int head = 0; head < a.kv_heads; head++, keys += a.key_dim, values += a.value_dim) {
        const int64_t first = ((int64_t)slot / BLOCK * a.kv_heads + head) * BLOCK;
        const int64_t at = first + slot % BLOCK;
        if (a.latent) {
            store_vector(kind, a.keys, at * a.key_dim, 1, keys, a.key_dim, a.key_scales, at);
            continue;
        }
        const int64_t column = first * a.key_dim + slot % BLOCK;
        store_vector(kind, a.keys, column, BLOCK, keys, a.key_dim, a.key_scales, at);
        store_vector(kind, a.values, at * a.value_dim, 1, values, a.value_dim, a.value_scales, at);
    }
}

static void store_kv(const struct attention *a, const struct forward_batch *batch, int row,
                     const float *keys, const float *values) {
    const int slot = (a->windowed ? batch->window_slot_mapping : batch->slot_mapping)[row];
    switch (a->kind) {
    case F16: return store_kv_of(F16, *a, slot, keys, values);
    case BF16: return store_kv_of(BF16, *a, slot, keys, values);
    case INT8: return store_kv_of(INT8, *a, slot, keys, values);
    default: return store_kv_of(F32, *a, slot, keys, values);
    }
}
