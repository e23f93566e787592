// The entry points that Python calls: a whole forward pass, or the pieces that stock layers use.
// Each takes one struct of arguments, mirrored in structures.py, and returns 1 if memory ran out.
#include "decoder.h"

// Defines cake_NAME. The block that follows is its body, in which `c` is its `struct NAME_call`.
#define ENTRY(name)                                                              \
    static void name##_body(const struct name##_call *c);                        \
    static void name##_entry(const void *call) { name##_body(call); }            \
    int cake_##name(const void *call) { return run_locked(name##_entry, call); } \
    static void name##_body(const struct name##_call *c)

struct run_call {
    const struct segment *segment;
    const struct forward_batch *batch;
};

ENTRY(run) { run_segment(c->segment, c->batch); }

struct multiply_call {
    const struct linear *linear;
    const float *x;
    float *y;
    int32_t rows;
};

ENTRY(multiply) { multiply(c->linear, NULL, c->x, c->rows, c->y); }

struct lora_call {
    const struct lora *lora;
    const int32_t *adapters;
    const float *x;
    float *y;
    int32_t rows;
};

ENTRY(lora) { add_lora(c->lora, c->adapters, c->x, c->rows, c->y); }

struct embed_call {
    const struct matrix *matrix;
    const int32_t *tokens;
    float *y;
    int32_t rows;
};

ENTRY(embed) {
    for (int64_t i = 0; i < c->rows; i++)
        matrix_row(c->matrix, c->tokens[i], c->y + i * c->matrix->inputs);
}

struct experts_call {
    const struct mlp *mlp;
    int32_t *topk_ids;
    float *topk_weights;
    const float *x;
    float *y;
    int32_t rows, top_k;
};

ENTRY(experts) {
    run_experts(c->mlp, (struct routing){c->topk_ids, c->topk_weights, c->top_k}, c->x, c->rows,
                c->y);
}

struct attend_call {
    const struct attention *attention;
    const struct forward_batch *batch;
    const float *queries, *keys, *values;
    float *y;
};

static void store_kv_task(const void *job, int row) {
    const struct attend_call *c = job;
    const struct attention *a = c->attention;
    const int64_t heads = (int64_t)row * a->kv_heads;
    const float *keys = c->keys + heads * a->key_dim, *values = c->values + heads * a->value_dim;
    store_kv(a, c->batch, row, keys, values);
}

ENTRY(attend) {
    const struct attention *a = c->attention;
    for_each_row(store_kv_task, c, c->batch->rows);
    attend(a, c->batch, c->queries, a->heads * a->key_dim, c->y);
}

struct all_reduce_call {
    const struct group *group;
    float *x;
    int64_t count;
};

ENTRY(all_reduce) { all_reduce(c->group, c->x, c->count); }

int cake_mailbox_bytes(void) { return sizeof(struct mailbox); }
int cake_lanes(void) { return LANES; }
int cake_panel(void) { return PANEL; }
