// Buffers for what passes between the phases of a step. They grow to the largest batch so far.
#pragma once
#include <setjmp.h>
#include <stdlib.h>

#include "pool.h"

enum buffer {
    ROTATIONS, NORMED, WIDE, ATTENDED, UPDATE, PREPARED, CHOSEN, SHARES, SORTED, EXPERT_OUTPUTS,
    BUFFERS
};

static struct { void *data; size_t bytes; } buffers[BUFFERS];
static jmp_buf out_of_memory;

// What the buffer held may be lost. Not for tasks: a failure returns from `take_turn`.
static void *scratch(enum buffer buffer, size_t rows, size_t row_bytes) {
    const size_t bytes = CEIL_DIV(rows * row_bytes, 64) * 64;
    if (bytes > buffers[buffer].bytes) {
        free(buffers[buffer].data);
        buffers[buffer].data = aligned_alloc(64, bytes);
        buffers[buffer].bytes = buffers[buffer].data ? bytes : 0;
        if (!buffers[buffer].data) longjmp(out_of_memory, 1);
    }
    return buffers[buffer].data;
}

static float *scratch_floats(enum buffer buffer, size_t rows, size_t width) {
    return scratch(buffer, rows, width * sizeof(float));
}

// Stages in one process take turns with the threads and the buffers. Gives 1 if memory ran out.
static int take_turn(void (*run)(const void *call), const void *call) {
    pthread_mutex_lock(&pool.turn);
    if (setjmp(out_of_memory)) {
        pthread_mutex_unlock(&pool.turn);
        return 1;
    }
    run(call);
    pthread_mutex_unlock(&pool.turn);
    return 0;
}
