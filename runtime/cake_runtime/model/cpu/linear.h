// Grouped matmul: multiplies each row by its expert's weights, for all experts in one phase. An
// ordinary linear layer is a stack of one expert.
#pragma once
#include "integer.h"
#include "lora.h"
#include "matmul.h"
#include "scratch.h"

#define TASK_ROWS 96

// A range of a matrix's outputs, starting at `first`. It fills the result from `column` on.
struct slice {
    const struct matrix *matrix;
    const int32_t *order;  // For act-order, the input that each column takes; otherwise null.
    int32_t first, outputs, column;
};

// An expert has one slice, unless its parts are stored differently. Each slice then takes a pass.
struct linear {
    const struct slice *slices;  // [passes][experts]. An unused slice has no outputs.
    const struct lora *lora;     // May be null. A stack of experts has none.
    int32_t passes, experts, inputs, outputs;
};

// The input rows of a grouped matmul, sorted by expert.
struct sorted_rows {
    const float *x;
    int64_t stride;
    const int32_t *first_rows;  // Each expert's first row, then the total.
    const int32_t *sources;     // The row of `x` for each sorted row; null if `x` is sorted.
    const int32_t *adapters;    // Each row's LoRA adapter; null if no row has one.
};

struct matmul_job {
    const struct linear *linear;
    const struct slice *slices;
    struct sorted_rows sorted;
    float *y;
    const int32_t *first_tasks;  // Each expert's first task, then the total.
    char *prepared;
    int64_t prepared_bytes;  // The size of one prepared row.
    struct lora_job *lora;   // Null unless an adapter applies.
};

// The size of an input row once it is prepared for the slice's tiles; 0 if they read it in place.
static int64_t prepared_bytes(const struct slice *s) {
    const int64_t groups = CEIL_DIV(s->matrix->inputs, GROUP);
    if (s->matrix->integer) return groups * sizeof(struct rounded_group);
    return s->order ? s->matrix->inputs * sizeof(float) : 0;
}

static const float *source_row(const struct sorted_rows *b, int row) {
    return b->x + (b->sources ? b->sources[row] : row) * b->stride;
}

static void prepare_row(const void *job, int row) {
    const struct matmul_job *p = job;
    const struct slice *s = &p->slices[range_of(p->sorted.first_rows, p->linear->experts, row)];
    if (!s->outputs) return;
    const int inputs = p->linear->inputs;
    const float *x = source_row(&p->sorted, row);
    float reordered[s->order ? inputs : 1];
    if (s->order) {
        for (int k = 0; k < inputs; k++) reordered[k] = x[s->order[k]];
        x = reordered;
    }
    void *prepared = p->prepared + row * p->prepared_bytes;
    if (s->matrix->integer) round_row(s->matrix->kind, x, inputs, prepared);
    else if (s->order) memcpy(prepared, x, inputs * sizeof(float));
}

// Applies the scale and the bias, and stores the sums. A slice may begin and end inside a band.
static void store_sums(const struct slice *s, const vec *sums, int vecs, int out, float *y) {
    const struct matrix *m = s->matrix;
    for (int v = 0; v < vecs; v++, out += LANES) {
        const int at = out - s->first;
        vec sum = sums[v];
        if (m->scales) sum *= load(F32, m->scales, out);
        if (m->bias) sum += load(F32, m->bias, out);
        if (at >= 0) store_some(y + at, s->outputs - at, sum);
        else for (int i = -at; i < MIN(LANES, s->outputs - at); i++) y[at + i] = sum[i];
    }
}

INLINE const void *input_row(const struct matmul_job *p, const struct slice *s, int row) {
    return prepared_bytes(s) ? p->prepared + row * p->prepared_bytes
                             : (const char *)source_row(&p->sorted, row);
}

INLINE void band(enum kind kind, int integer, int rows, int panels, const struct matmul_job *p,
                 const struct slice *s, int row, int out) {
    const struct matrix *m = s->matrix;
    const void *x[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) x[r] = input_row(p, s, row + r);
    ROLLED for (int end = out + BAND; out < end; out += panels * PANEL) {
        const char *weights = m->panels + out / PANEL * m->panel_bytes;
        float *y = p->y + (int64_t)row * p->linear->outputs + s->column;
        EACH_SUM __builtin_prefetch(y + r * p->linear->outputs + out - s->first + v * LANES, 1);
        tile_sums results;
        if (integer) integer_tile(kind, rows, panels, m, weights, (void *)x, results);
        else if (kind == FP8) fp8_tile(rows, panels, m, weights, (void *)x, results);
        else float_tile(kind, rows, panels, m, weights, (void *)x, 0, m->inputs, results);
        for (int r = 0; r < rows; r++)
            store_sums(s, results[r], panels * PANEL_VECS, out, y + r * p->linear->outputs);
    }
}

INLINE void bands_of(enum kind kind, int integer, const struct matmul_job *p, const struct slice *s,
                     int row, int end, int out, int bands) {
    const int most = integer ? INTEGER_ROWS : TILE_ROWS;
    // AVX-512 has enough registers for two panels, unless each group needs its own sums.
    const int panels = LANES == 16 && kind <= BF16 ? 2 : 1;
    if (LANES == 16 && bands == 2) return band(kind, integer, 1, MOST_PANELS, p, s, row, out);
    for (int rows; row < end; row += rows) {
        rows = CEIL_DIV(end - row, CEIL_DIV(end - row, most));
        // With few rows, take several panels at once to hide the latency of each multiply-add.
        if (rows == 1) band(kind, integer, 1, BAND / PANEL, p, s, row, out);
        else if (rows == 2) band(kind, integer, 2, 2, p, s, row, out);
        else if (rows == 3) band(kind, integer, 3, panels, p, s, row, out);
        else if (rows == 4 || most == 4) band(kind, integer, 4, panels, p, s, row, out);
        else if (rows == 5) band(kind, integer, 5, panels, p, s, row, out);
        else band(kind, integer, 6, panels, p, s, row, out);
    }
}

typedef vec band_sums[BAND / LANES];

INLINE void add_step(int rows, int panels, const void *weights, const float *const *x, int first,
                     int panel, band_sums *sums) {
    const struct matrix step = {.panel_bytes = GROUP * PANEL * sizeof(float)};
    const float *inputs[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) inputs[r] = x[r] + first;
    tile_sums results;
    float_tile(F32, rows, panels, &step, weights, inputs, 0, GROUP, results);
    EACH_SUM sums[r][panel * PANEL_VECS + v] += results[r][v];
}

// The float matmul of a grouped matrix. It dequantises each step once, for all the task's rows.
static void dequantized_band(const struct matmul_job *p, const struct slice *s, int row, int rows,
                             int out) {
    const int panels = LANES == 16 ? 2 : 1;
    struct panel_reader readers[BAND / PANEL];
    vec weights[BAND / PANEL][GROUP][PANEL_VECS] __attribute__((aligned(64)));
    band_sums sums[TASK_ROWS];
    const float *x[TASK_ROWS];
    memset(sums, 0, rows * sizeof *sums);
    for (int r = 0; r < rows; r++) x[r] = input_row(p, s, row + r);
    for (int i = 0; i < BAND / PANEL; i++) start_panel(readers + i, s->matrix, out + i * PANEL);
    for (int k = 0; k < s->matrix->inputs; k += GROUP) {
        for (int i = 0; i < BAND / PANEL; i++) read_step(readers + i, weights[i]);
        int r = 0;
        for (; r + TILE_ROWS <= rows; r += TILE_ROWS)
            ROLLED for (int i = 0; i < BAND / PANEL; i += panels)
                add_step(TILE_ROWS, panels, weights[i], x + r, k, i, sums + r);
        for (; r < rows; r++) add_step(1, BAND / PANEL, weights, x + r, k, 0, sums + r);
    }
    float *y = p->y + (int64_t)row * p->linear->outputs + s->column;
    for (int r = 0; r < rows; r++)
        store_sums(s, sums[r], BAND / LANES, out, y + r * p->linear->outputs);
}

// Each kind gets its own function, because the compiler's time grows faster than a function does.
#define BANDS_OF(kind, integer)                                                                  \
    static __attribute__((noinline)) void bands_##kind##_##integer(                              \
        const struct matmul_job *p, const struct slice *s, int row, int end, int out, int bands) \
    { bands_of(kind, integer, p, s, row, end, out, bands); }
BANDS_OF(F32, 0) BANDS_OF(F16, 0) BANDS_OF(BF16, 0) BANDS_OF(INT8, 0) BANDS_OF(FP8, 0)
BANDS_OF(INT8, 1) BANDS_OF(INT4, 1) BANDS_OF(INT5, 1) BANDS_OF(INT6, 1) BANDS_OF(GROUPED_INT8, 1)
BANDS_OF(TABLE, 1) BANDS_OF(TABLE16, 1)

static int band_count(const struct slice *s) {
    return CEIL_DIV(s->first + s->outputs, BAND) - s->first / BAND;
}

// A single row is bound by memory bandwidth, which is higher when more panels are read at once.
static int bands_per_task(const struct slice *s, int rows) {
    return rows == 1 && band_count(s) >= 4 * pool.threads ? MOST_PANELS * PANEL / BAND : 1;
}

static void multiply_bands(const struct matmul_job *p, const struct slice *s, int row, int end,
                           int out, int bands) {
    const struct matrix *m = s->matrix;
    if (is_grouped(m->kind) && !m->integer) {
        for (int i = 0; i < bands; i++) dequantized_band(p, s, row, end - row, out + i * BAND);
        return;
    }
    switch (m->kind) {
    case F32: return bands_F32_0(p, s, row, end, out, bands);
    case F16: return bands_F16_0(p, s, row, end, out, bands);
    case BF16: return bands_BF16_0(p, s, row, end, out, bands);
    case FP8: return bands_FP8_0(p, s, row, end, out, bands);
    case INT8: return (m->integer ? bands_INT8_1 : bands_INT8_0)(p, s, row, end, out, bands);
    case INT4: return bands_INT4_1(p, s, row, end, out, bands);
    case INT5: return bands_INT5_1(p, s, row, end, out, bands);
    case INT6: return bands_INT6_1(p, s, row, end, out, bands);
    case GROUPED_INT8: return bands_GROUPED_INT8_1(p, s, row, end, out, bands);
    case TABLE: return bands_TABLE_1(p, s, row, end, out, bands);
    case TABLE16: return bands_TABLE16_1(p, s, row, end, out, bands);
    }
}

// An adapter needs no phase of its own. Its shrink tasks are numbered last and so run first, and
// each task of the matmul then expands into the outputs that it has just written.
static void matmul_task(const void *job, int task) {
    const struct matmul_job *p = job;
    const int tasks = p->first_tasks[p->linear->experts];
    if (task >= tasks) return shrink_task(p->lora, task - tasks);
    const int expert = range_of(p->first_tasks, p->linear->experts, task);
    const struct slice *s = &p->slices[expert];
    const int32_t *first_rows = p->sorted.first_rows + expert;
    const int each = bands_per_task(s, first_rows[1] - first_rows[0]), all = band_count(s);
    const int own = (task - p->first_tasks[expert]) * each, bands = MIN(each, all - own % all);
    const int out = (s->first / BAND + own % all) * BAND;
    const int row = first_rows[0] + own / all * TASK_ROWS;
    const int end = MIN(row + TASK_ROWS, first_rows[1]);
    const int from = s->column + out, to = s->column + MIN(out + bands * BAND, s->outputs);
    if (p->lora) prefetch_expansion(p->lora, row, from, to);
    multiply_bands(p, s, row, end, out, bands);
    if (p->lora) expand(p->lora, row, end, from, to);
}

// Writes the rows of `y` in the sorted order.
static void multiply_grouped(const struct linear *linear, struct sorted_rows sorted, float *y) {
    const int experts = linear->experts, rows = sorted.first_rows[experts];
    struct lora_job lora;
    const int adapted = linear->lora && sorted.adapters;
    if (adapted) begin_lora(&lora, linear->lora, sorted.adapters, sorted.x, sorted.stride, rows, y);
    for (int pass = 0; pass < linear->passes; pass++) {
        int32_t first_tasks[experts + 1];
        struct matmul_job p = {linear, linear->slices + pass * experts, sorted, y, first_tasks};
        p.lora = adapted ? &lora : NULL;
        first_tasks[0] = 0;
        for (int e = 0; e < experts; e++) {
            const int own_rows = sorted.first_rows[e + 1] - sorted.first_rows[e];
            const int bands = CEIL_DIV(own_rows, TASK_ROWS) * band_count(&p.slices[e]);
            const int tasks = CEIL_DIV(bands, bands_per_task(&p.slices[e], own_rows));
            first_tasks[e + 1] = first_tasks[e] + tasks;
            if (tasks) p.prepared_bytes = MAX(p.prepared_bytes, prepared_bytes(&p.slices[e]));
        }
        if (p.prepared_bytes) {
            p.prepared = scratch(PREPARED, rows, p.prepared_bytes);
            for_each_row(prepare_row, &p, rows);
        }
        const int shrink_tasks = adapted && pass == 0 ? lora.shrink_tasks : 0;
        parallel(matmul_task, &p, first_tasks[experts] + shrink_tasks);
    }
}

static void multiply(const struct linear *linear, const int32_t *adapters, const float *x, int rows,
                     float *y) {
    const struct sorted_rows all = {x, linear->inputs, (int32_t[]){0, rows}, NULL, adapters};
    multiply_grouped(linear, all, y);
}
