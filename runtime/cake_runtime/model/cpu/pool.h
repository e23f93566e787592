// A thread pool that runs numbered tasks.
//
// A waiting thread first spins, because a wake-up costs more than one phase of a decode step. It
// then sleeps, so that another stage on this host gets every core. It never yields, because on a
// busy host that gives away a whole time slice in each phase. A phase waits for its tasks and not
// for its threads, so a helper thread that has no core delays nothing.
#pragma once
#include <pthread.h>
#include <stdatomic.h>

#include "vector.h"

#define SPINS 4096  // About a tenth of a millisecond.
#define LIGHT_ROWS 8  // Rows per task for cheap work such as a norm. Fewer are not worth a thread.

typedef void task_fn(const void *job, int task);

static struct {
    pthread_mutex_t in_use, lock;
    pthread_cond_t changed;
    int threads;
    atomic_int sleepers;
    task_fn *run;
    const void *job;
    _Alignas(64) atomic_int unclaimed;
    _Alignas(64) atomic_int unfinished;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 1};

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

enum goal { NONE, SOME };

static void wait_until(atomic_int *count, enum goal goal) {
    for (int spin = 0; spin < SPINS; spin++) {
        if ((*count ? SOME : NONE) == goal) return;
        relax();
    }
    pthread_mutex_lock(&pool.lock);
    pool.sleepers++;
    while ((*count ? SOME : NONE) != goal) pthread_cond_wait(&pool.changed, &pool.lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.lock);
}

static void wake_sleepers(void) {
    if (!pool.sleepers) return;
    pthread_mutex_lock(&pool.lock);  // Waits for any thread that is about to sleep.
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_broadcast(&pool.changed);
}

static void run_tasks(void) {
    for (int left; (left = pool.unclaimed) > 0;)
        if (atomic_compare_exchange_weak(&pool.unclaimed, &left, left - 1)) {
            pool.run(pool.job, left - 1);
            if (--pool.unfinished == 0) wake_sleepers();
        }
}

static void *helper_thread(void *unused) {
    for (;;) {
        wait_until(&pool.unclaimed, SOME);
        run_tasks();
    }
    return unused;
}

// Runs the tasks from the last to the first, and returns when all are done.
static void parallel(task_fn *run, const void *job, int tasks) {
    if (tasks == 0) return;
    if (tasks == 1) return run(job, 0);
    pool.run = run;
    pool.job = job;
    pool.unfinished = tasks;
    pool.unclaimed = tasks;
    wake_sleepers();
    run_tasks();
    wait_until(&pool.unfinished, NONE);
}

struct rows_job { task_fn *run; const void *job; int rows; };

static void rows_task(const void *job, int task) {
    const struct rows_job *j = job;
    for (int row = task * LIGHT_ROWS; row < MIN(j->rows, (task + 1) * LIGHT_ROWS); row++)
        j->run(j->job, row);
}

static void for_each_row(task_fn *run, const void *job, int rows) {
    parallel(rows_task, &(struct rows_job){run, job, rows}, CEIL_DIV(rows, LIGHT_ROWS));
}

// Returns which of `count` ranges holds `item`, given the start of each. A range may be empty.
static int range_of(const int32_t *starts, int count, int item) {
    int low = 0;
    while (count - low > 1) {
        const int middle = (low + count) / 2;
        if (starts[middle] <= item) low = middle;
        else count = middle;
    }
    return low;
}

// Starts helper threads until there are `threads` in all. The pool never shrinks.
void cake_use_threads(int threads) {
    pthread_mutex_lock(&pool.in_use);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);  // Tasks keep whole rows on the stack.
    for (pthread_t thread; pool.threads < threads; pool.threads++)
        if (pthread_create(&thread, &attributes, helper_thread, NULL)) break;
    pthread_attr_destroy(&attributes);
    pthread_mutex_unlock(&pool.in_use);
}
