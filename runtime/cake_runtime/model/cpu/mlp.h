// An MLP, or a mixture of experts (MoE). The structs mirror the classes in model/decoder.py.
#pragma once
#include <math.h>

#include "linear.h"

// Must match FUNCTIONS in structures.py.
enum function { SILU, GELU_TANH, RELU2 };

struct mlp {
    const struct linear *up, *down;
    int32_t function, gated;
    float alpha, limit, up_offset;  // `limit` is infinite if there is no clamp.
};

struct router {
    const struct linear *linear;
    int32_t top_k, renormalize;
};

// Each row's `top_k` experts and their routing weights.
struct routing {
    int32_t *topk_ids;
    float *topk_weights;
    int32_t top_k;
};

struct activation_job { const struct mlp *mlp; float *rows; };

// The result replaces the first half of the row, or all of it if there is no gate.
static void activate_row(const void *job, int row) {
    const struct activation_job *j = job;
    const struct mlp m = *j->mlp;
    const int width = m.down->inputs;
    const vec limit = splat(m.limit);
    float *x = j->rows + (int64_t)row * m.up->outputs;
    for (int i = 0; i < width; i += LANES) {
        vec gate = load_some(x + i, width - i, 0);
        gate = choose(gate > limit, limit, gate);
        // (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 * sqrt(2 / pi).
        const vec slope = m.function == SILU ? splat(m.alpha)
                                             : 1.59576912f * (1 + 0.044715f * gate * gate);
        vec y = gate * (m.function == RELU2 ? choose(gate < splat(0), splat(0), gate)
                                            : sigmoid(slope * gate));
        if (m.gated) {
            const vec up = load_some(x + width + i, width - i, 0);
            y *= choose(up > limit, limit, choose(up < -limit, -limit, up)) + m.up_offset;
        }
        store_some(x + i, width - i, y);
    }
}

static void run_grouped(const struct mlp *m, struct sorted_rows sorted, float *y) {
    const int rows = sorted.first_rows[m->up->experts];
    float *wide = scratch_floats(WIDE, rows, m->up->outputs);
    multiply_grouped(m->up, sorted, wide);
    for_each_row(activate_row, &(struct activation_job){m, wide}, rows);
    sorted = (struct sorted_rows){wide, m->up->outputs, sorted.first_rows, NULL, sorted.adapters};
    multiply_grouped(m->down, sorted, y);
}

static void run_mlp(const struct mlp *m, const int32_t *adapters, const float *x, int rows,
                    float *y) {
    run_grouped(m, (struct sorted_rows){x, m->up->inputs, (int32_t[]){0, rows}, NULL, adapters}, y);
}

struct route_job { const struct router *router; const float *logits; struct routing routing; };

// Ranks the experts by logit. A tie goes to the expert with the lower index.
static void route_row(const void *job, int row) {
    const struct route_job *j = job;
    const int experts = j->router->linear->outputs, top_k = j->routing.top_k;
    const float *logits = j->logits + (int64_t)row * experts;
    int32_t *topk_ids = j->routing.topk_ids + row * top_k;
    float *topk_weights = j->routing.topk_weights + row * top_k, total = 0;
    for (int e = 0; e < experts; e++) {
        int rank = MIN(e, top_k);
        for (; rank && logits[e] > logits[topk_ids[rank - 1]]; rank--)
            if (rank < top_k) topk_ids[rank] = topk_ids[rank - 1];
        if (rank < top_k) topk_ids[rank] = e;
    }
    const float top = logits[topk_ids[0]];
    for (int k = 0; k < top_k; k++) topk_weights[k] = expf(logits[topk_ids[k]] - top);
    if (j->router->renormalize) for (int k = 0; k < top_k; k++) total += topk_weights[k];
    else for (int e = 0; e < experts; e++) total += expf(logits[e] - top);
    for (int k = 0; k < top_k; k++) topk_weights[k] /= total;
}

static struct routing route(const struct router *router, const float *x, int rows) {
    const int top_k = router->top_k;
    const struct routing routing = {scratch(TOPK_IDS, rows, top_k * sizeof(int32_t)),
                                    scratch_floats(TOPK_WEIGHTS, rows, top_k), top_k};
    float *logits = scratch_floats(WIDE, rows, router->linear->outputs);
    multiply(router->linear, NULL, x, rows, logits);
    for_each_row(route_row, &(struct route_job){router, logits, routing}, rows);
    return routing;
}

struct mix_job {
    struct routing routing;
    const int32_t *output_rows;  // The row in `outputs` for each of the rows' chosen experts.
    const float *outputs;
    float *y;
    int64_t size;
};

// Sums the experts' outputs in the row's own top-k order, so the sum does not depend on the batch.
static void mix_row(const void *job, int row) {
    const struct mix_job j = *(const struct mix_job *)job;
    float *restrict y = memset(j.y + row * j.size, 0, j.size * sizeof(float));
    for (int choice = row * j.routing.top_k; choice < (row + 1) * j.routing.top_k; choice++) {
        const float *output = j.outputs + j.output_rows[choice] * j.size;
        const float weight = j.routing.topk_weights[choice];
        for (int i = 0; i < j.size; i++) y[i] += weight * output[i];
    }
}

static void run_experts(const struct mlp *m, struct routing routing, const float *x, int rows,
                        float *y) {
    const int experts = m->up->experts, choices = rows * routing.top_k, size = m->down->outputs;
    int32_t *sources = scratch(SORTED, choices, 2 * sizeof(int32_t));
    int32_t *output_rows = sources + choices;
    // A counting sort. Each expert's end moves down to its start as its rows are placed.
    int32_t first_rows[experts + 1];
    memset(first_rows, 0, sizeof first_rows);
    for (int i = 0; i < choices; i++) first_rows[routing.topk_ids[i]]++;
    for (int e = 0; e < experts; e++) first_rows[e + 1] += first_rows[e];
    for (int i = choices - 1; i >= 0; i--) {
        output_rows[i] = --first_rows[routing.topk_ids[i]];
        sources[output_rows[i]] = i / routing.top_k;
    }
    float *outputs = scratch_floats(EXPERT_OUTPUTS, choices, size);
    run_grouped(m, (struct sorted_rows){x, m->up->inputs, first_rows, sources}, outputs);
    for_each_row(mix_row, &(struct mix_job){routing, output_rows, outputs, y, size}, rows);
}
