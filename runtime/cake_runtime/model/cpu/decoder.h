// A forward pass through a range of layers. The structs mirror the classes in model/decoder.py.
#pragma once
#include "all_reduce.h"
#include "attention.h"
#include "mlp.h"

struct norm {
    const float *weight, *bias;  // The bias may be null.
    int32_t size, width, centered;
    float epsilon;
};

struct rope {
    const float *frequencies, *long_frequencies;  // The second is null without LongRoPE.
    const int32_t *axes;                          // Null without M-RoPE.
    int32_t pairs, interleaved, period;
    float gain, query_growth;
};

// A null norm or router is skipped.
struct layer {
    const struct norm *attention_norm, *query_norm, *key_norm, *attention_output_norm;
    const struct norm *mlp_norm, *mlp_output_norm, *value_norm;
    const struct linear *qkv, *output;
    const struct attention *attention;
    const struct router *router;
    const struct mlp *mlp;
    int32_t rope, parallel;  // `rope` is an index into the segment's ropes, or -1 for none.
    int32_t keys_as_values;
    float residual_scale, output_scale;
};

struct segment {
    const struct matrix *embedding;  // Null unless the segment starts the model.
    const struct layer *layers;
    const struct rope *ropes;
    const struct norm *norm;
    const struct linear *head;  // Null unless the segment ends the model.
    const struct group *group;  // Null unless other ranks compute parts of each block's output.
    int32_t first_layer, layer_count, rope_count, most_pairs, hidden_size;
    float embedding_scale, logit_scale, logit_cap;  // A cap of 0 means no cap.
};

// The state that all rows share during one phase of the forward pass.
struct pass {
    const struct segment *segment;
    const struct forward_batch *batch;
    float *rotations;  // [rows][ropes][cosines, sines][most_pairs]
    float *normed, *update;  // The input and the output of the attention or the MLP.
    float *qkv;
    const struct layer *layer;
    const struct norm *norm;
    float output_scale;
};

// `y` may be the same array as `x`.
static void normalize(const struct norm *norm, const float *x, float *y) {
    const struct norm n = *norm;
    for (int first = 0, end = n.width; first < n.size; first = end, end += n.width) {
        vec sum = splat(0), squares = splat(0);
        if (n.centered)
            for (int i = first; i < end; i += LANES) sum += load_some(x + i, end - i, 0);
        const float mean = lane_sum(sum) / n.width;
        for (int i = first; i < end; i += LANES) {
            const vec centered = load_some(x + i, end - i, mean) - mean;
            squares = fused(centered, centered, squares);
        }
        const float scale = 1 / sqrtf(lane_sum(squares) / n.width + n.epsilon);
        for (int i = first; i < end; i++) y[i] = n.weight[i] * ((x[i] - mean) * scale);
    }
    if (n.bias) for (int i = 0; i < n.size; i++) y[i] += n.bias[i];
}

static float *rotation_of(const struct pass *p, int64_t row, int rope) {
    return p->rotations + (row * p->segment->rope_count + rope) * 2 * p->segment->most_pairs;
}

static void begin_row(const void *job, int row) {
    const struct pass *p = job;
    const struct segment *s = p->segment;
    for (int index = 0; index < s->rope_count; index++) {
        const struct rope *rope = &s->ropes[index];
        float *cosines = rotation_of(p, row, index), *sines = cosines + s->most_pairs;
        const int is_long = rope->long_frequencies && p->batch->long_rope && p->batch->long_rope[row];
        const float *frequencies = is_long ? rope->long_frequencies : rope->frequencies;
        const int32_t *by_axis = rope->axes ? p->batch->rope_positions : NULL;
        for (int i = 0; i < rope->pairs; i++) {
            const int at = by_axis ? by_axis[3 * row + rope->axes[i]] : p->batch->positions[row];
            const float angle = at * frequencies[i];
            cosines[i] = cosf(angle) * rope->gain;
            sines[i] = sinf(angle) * rope->gain;
        }
    }
    if (!s->embedding) return;
    float *hidden = p->batch->hidden + (int64_t)row * s->hidden_size;
    matrix_row(s->embedding, p->batch->tokens[row], hidden);
    for (int i = 0; i < s->hidden_size; i++) hidden[i] *= s->embedding_scale;
}

struct image_job { const struct forward_batch *batch; int64_t size, layer; };

// The first features replace a row's embedding, and later ones are added before their layer.
static void image_row(const void *job, int index) {
    const struct image_job j = *(const struct image_job *)job;
    const float *features = j.batch->image_features + (j.layer * j.batch->images + index) * j.size;
    float *restrict hidden = j.batch->hidden + j.batch->image_rows[index] * j.size;
    if (j.layer == 0) memcpy(hidden, features, j.size * sizeof(float));
    else for (int i = 0; i < j.size; i++) hidden[i] += features[i];
}

static void norm_row(const void *job, int row) {
    const struct pass *p = job;
    const int64_t size = p->segment->hidden_size, at = row * size;
    if (p->norm) normalize(p->norm, p->batch->hidden + at, p->normed + at);
    else memcpy(p->normed + at, p->batch->hidden + at, size * sizeof(float));
}

static void add_row(const void *job, int row) {
    const struct pass *p = job;
    const int64_t size = p->segment->hidden_size;
    const float scale = p->layer->residual_scale, output_scale = p->output_scale;
    float *restrict hidden = p->batch->hidden + row * size, *update = p->update + row * size;
    if (p->norm) normalize(p->norm, update, update);
    for (int i = 0; i < size; i++) hidden[i] = (hidden[i] + scale * update[i]) * output_scale;
}

INLINE void rotate(float *restrict lows, float *restrict highs, int stride, int pairs,
                   const float *cosines, const float *sines) {
    for (int i = 0; i < pairs; i++) {
        const float low = lows[i * stride], high = highs[i * stride];
        lows[i * stride] = low * cosines[i] - high * sines[i];
        highs[i * stride] = high * cosines[i] + low * sines[i];
    }
}

// Applies QK-norm and RoPE to a row, and stores its keys and values in the KV cache.
static void qkv_row(const void *job, int row) {
    const struct pass *p = job;
    const struct layer *layer = p->layer;
    const struct attention *a = layer->attention;
    float *queries = p->qkv + (int64_t)row * layer->qkv->outputs;
    float *keys = queries + a->heads * a->key_dim, *values = keys + a->kv_heads * a->key_dim;
    const struct norm *value_norm = layer->value_norm;
    float normed_values[value_norm ? value_norm->size : 1];
    if (value_norm) normalize(value_norm, layer->keys_as_values ? keys : values, normed_values);
    if (layer->query_norm) normalize(layer->query_norm, queries, queries);
    if (layer->key_norm) normalize(layer->key_norm, keys, keys);
    if (layer->rope >= 0) {
        const struct rope rope = p->segment->ropes[layer->rope];
        const float *cosines = rotation_of(p, row, layer->rope);
        const float *sines = cosines + p->segment->most_pairs;
        for (float *head = queries; head < values; head += a->key_dim)
            if (rope.interleaved) rotate(head, head + 1, 2, rope.pairs, cosines, sines);
            else rotate(head, head + rope.pairs, 1, rope.pairs, cosines, sines);
        if (rope.query_growth) {
            const int periods = p->batch->positions[row] / rope.period;
            const float scale = 1 + rope.query_growth * logf(1 + periods);
            for (float *x = queries; x < keys; x++) *x *= scale;
        }
    }
    store_kv(a, p->batch, row, keys, value_norm ? normed_values : values);
}

static void each_row_with(const struct norm *norm, task_fn *run, struct pass p) {
    p.norm = norm;
    for_each_row(run, &p, p.batch->rows);
}

static void add_update(const struct norm *norm, struct pass p) {
    const struct segment *s = p.segment;
    if (s->group) all_reduce(s->group, p.update, (int64_t)p.batch->rows * s->hidden_size);
    each_row_with(norm, add_row, p);
}

static void run_layer(struct pass p, const struct layer *layer) {
    const int rows = p.batch->rows;
    const int32_t *adapters = p.batch->adapters;
    float *attended = scratch_floats(ATTENDED, rows, layer->output->inputs);
    p.layer = layer;
    p.output_scale = 1;
    p.qkv = scratch_floats(WIDE, rows, layer->qkv->outputs);

    each_row_with(layer->attention_norm, norm_row, p);
    multiply(layer->qkv, adapters, p.normed, rows, p.qkv);
    for_each_row(qkv_row, &p, rows);
    attend(layer->attention, p.batch, p.qkv, layer->qkv->outputs, attended);
    multiply(layer->output, adapters, attended, rows, p.update);
    add_update(layer->attention_output_norm, p);

    if (!layer->parallel) each_row_with(layer->mlp_norm, norm_row, p);
    if (!layer->router) run_mlp(layer->mlp, adapters, p.normed, rows, p.update);
    else run_experts(layer->mlp, route(layer->router, p.normed, rows), p.normed, rows, p.update);
    p.output_scale = layer->output_scale;
    add_update(layer->mlp_output_norm, p);
}

static void logits_row(const void *job, int row) {
    const struct pass *p = job;
    const struct segment s = *p->segment;
    const int size = s.head->outputs;
    float *logits = p->batch->logits + (int64_t)row * size;
    for (int i = 0; i < size; i += LANES) {
        const vec scaled = load_some(logits + i, size - i, 0) * s.logit_scale;
        store_some(logits + i, size - i, s.logit_cap ? soft_cap(scaled, s.logit_cap) : scaled);
    }
}

static void run_segment(const struct segment *s, const struct forward_batch *batch) {
    const int64_t size = s->hidden_size;
    const struct pass p = {
        s, batch, scratch_floats(ROTATIONS, batch->rows, s->rope_count * 2 * s->most_pairs),
        scratch_floats(NORMED, batch->rows, size), scratch_floats(UPDATE, batch->rows, size)};
    for_each_row(begin_row, &p, batch->rows);
    for (int i = 0; i < s->layer_count; i++) {
        const struct image_job images = {batch, size, s->first_layer + i};
        if (images.layer < batch->image_depth) for_each_row(image_row, &images, batch->images);
        run_layer(p, &s->layers[i]);
    }
    if (!s->head) return;
    for (int i = 0; i < batch->samples; i++)
        normalize(s->norm, batch->hidden + batch->sample_rows[i] * size, p.normed + i * size);
    multiply(s->head, NULL, p.normed, batch->samples, batch->logits);
    if (s->logit_scale != 1 || s->logit_cap) parallel(logits_row, &p, batch->samples);
}
