// Scratch buffers for the activations of a forward pass. They grow to the largest batch so far.
#pragma once
#include <setjmp.h>
#include <stdlib.h>

#include "pool.h"

enum buffer {
    ROTATIONS, NORMED, WIDE, ATTENDED, UPDATE, PREPARED, TOPK_IDS, TOPK_WEIGHTS, SORTED,
    EXPERT_OUTPUTS, SHRUNK, BUFFERS
};

static struct { void *data; size_t bytes; } buffers[BUFFERS];
static jmp_buf out_of_memory;

// The buffer's contents may be lost. Tasks must not call this: a failure jumps to `run_locked`.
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

// Locks the thread pool and the buffers, which a process's stages share. Returns 1 if out of
// memory.
static int run_locked(void (*run)(const void *call), const void *call) {
    pthread_mutex_lock(&pool.in_use);
    if (setjmp(out_of_memory)) {
        pthread_mutex_unlock(&pool.in_use);
        return 1;
    }
    run(call);
    pthread_mutex_unlock(&pool.in_use);
    return 0;
}
