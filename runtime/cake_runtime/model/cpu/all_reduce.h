// A sum over the processes of a stage, through memory that they share.
//
// Each rank publishes its numbers, and then adds up everybody's in the order of the ranks. So all
// ranks get the same bits, whatever the batch. Rounds alternate between two buffers: a rank that
// begins round n + 2 has seen every rank publish n + 1, so none still reads round n.
#pragma once
#include <limits.h>
#include <unistd.h>
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

#include "pool.h"

#define ROUND_FLOATS (1 << 15)
#define RANK_SPINS (4 * SPINS)  // Ranks with unequal numbers of heads arrive further apart.

struct mailbox {
    _Alignas(64) atomic_uint round;  // The last that its rank has published.
    atomic_int sleepers;
    atomic_int core;  // Where its rank ran then.
    _Alignas(64) float buffers[2][ROUND_FLOATS];
};

struct group {
    struct mailbox *mailboxes;  // One for each rank, all zeros at first.
    int32_t rank, ranks;
};

#ifdef __linux__
int sched_getcpu(void);  // <sched.h> declares it only under _GNU_SOURCE.
static int own_core(void) { return sched_getcpu(); }
static void sleep_while(atomic_uint *word, unsigned value) {
    syscall(SYS_futex, word, FUTEX_WAIT, value, NULL, NULL, 0);
}
static void wake_all(atomic_uint *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX); }
#else
static int own_core(void) { return 0; }
static void sleep_while(atomic_uint *word, unsigned value) { usleep(50); }
static void wake_all(atomic_uint *word) {}
#endif

// Waits for as long as it takes. If a rank is lost, another thread ends the process.
static void await_round(struct mailbox *box, unsigned round, int spins) {
    for (int spin = 0; spin < spins && box->round == round - 1; spin++) relax();
    while (box->round == round - 1) {
        box->sleepers++;
        sleep_while(&box->round, round - 1);
        box->sleepers--;
    }
}

static void all_reduce(const struct group *group, float *restrict x, int64_t count) {
    struct mailbox *own = &group->mailboxes[group->rank];
    for (; count > 0; x += ROUND_FLOATS, count -= ROUND_FLOATS) {
        const int size = MIN(count, ROUND_FLOATS);
        const unsigned round = own->round + 1;
        memcpy(own->buffers[round % 2], x, size * sizeof(float));
        const int core = own->core = own_core();
        own->round = round;
        if (own->sleepers) wake_all(&own->round);
        for (int rank = 0; rank < group->ranks; rank++) {
            struct mailbox *box = &group->mailboxes[rank];
            // To spin on the core that the awaited rank needs would only delay it.
            await_round(box, round, box->core == core ? 0 : RANK_SPINS);
            const float *restrict part = box->buffers[round % 2];
            if (rank == 0) memcpy(x, part, size * sizeof(float));
            else for (int i = 0; i < size; i++) x[i] += part[i];
        }
    }
}
