/* A pool with no barrier: a job ends when its tasks do, so a descheduled idle thread delays nobody. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kernels.h"

/* Long enough to cover Python's work between two programs, and no longer. */
#define SPIN_NS 20000
#define YIELD_NS 150000

typedef struct {
    _Alignas(64) _Atomic uint64_t range; /* end << 32 | next: adjacent tasks prefetch for each other */
    Threads *pool;
    pthread_t thread;
} Worker;

struct Threads {
    int count;
    const Machine *machine;
    Task *task;
    const void *job;
    _Alignas(64) _Atomic i64 unfinished;
    _Alignas(64) _Atomic i64 generation;
    _Atomic int sleepers;
    _Atomic bool stopping;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    Worker workers[MAX_THREADS];
};

static i64 now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (i64)1000000000 + time.tv_nsec;
}

static void wake(Threads *pool) {
    if (!atomic_load(&pool->sleepers)) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

/* Wait until `*word == value` is as `equal` says: spin, then yield, then sleep. */
static void await(Threads *pool, _Atomic i64 *word, i64 value, bool equal) {
    if ((atomic_load(word) == value) == equal) return;
    for (i64 start = now_ns(), waited = 0; waited < YIELD_NS; waited = now_ns() - start) {
        for (int spin = 0; spin < 16; spin++) {
            if ((atomic_load(word) == value) == equal) return;
#ifdef __x86_64__
            __builtin_ia32_pause();
#endif
        }
        if (waited > SPIN_NS) sched_yield();
    }
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    while ((atomic_load(word) == value) != equal) pthread_cond_wait(&pool->changed, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

/* Takes from the front of its own range, and from the back of another's. */
static i64 claim(Worker *worker, bool own) {
    uint64_t range = atomic_load(&worker->range);
    while ((uint32_t)range < range >> 32) {
        if (atomic_compare_exchange_weak(&worker->range, &range, own ? range + 1 : range - (1ull << 32)))
            return own ? (uint32_t)range : (i64)(range >> 32) - 1;
    }
    return -1;
}

/* The job is read only after a claim, since it cannot change while one of its tasks is open. */
static void work(Threads *pool, int self) {
    i64 done = 0;
    for (int other = 0; other < pool->count; other++) {
        Worker *worker = &pool->workers[(self + other) % pool->count];
        for (i64 index; (index = claim(worker, !other)) >= 0; done++) {
            void *scratch = pool->machine->thread_scratch + (i64)self * THREAD_SCRATCH;
            pool->task(pool->machine, pool->job, index, scratch);
        }
    }
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done && self) wake(pool);
}

static void *serve(void *argument) {
    Worker *worker = argument;
    Threads *pool = worker->pool;
    for (i64 seen = 0;;) {
        await(pool, &pool->generation, seen, false);
        seen = atomic_load(&pool->generation);
        if (atomic_load(&pool->stopping)) return NULL;
        work(pool, (int)(worker - pool->workers));
    }
}

void parallel(const Machine *machine, Task *task, const void *job, i64 count) {
    Threads *pool = machine->threads;
    if (count <= 1 || pool->count == 1) {
        for (i64 index = 0; index < count; index++) task(machine, job, index, machine->thread_scratch);
        return;
    }
    pool->machine = machine, pool->task = task, pool->job = job;
    atomic_store(&pool->unfinished, count);
    for (i64 i = 0; i < pool->count; i++) {
        uint64_t first = count * i / pool->count, end = count * (i + 1) / pool->count;
        atomic_store_explicit(&pool->workers[i].range, end << 32 | first, memory_order_release);
    }
    atomic_fetch_add(&pool->generation, 1);
    wake(pool);
    work(pool, 0);
    await(pool, &pool->unfinished, 0, true);
}

/* The caller is thread 0. If the system refuses a thread, the pool runs with fewer. */
Threads *start_threads(int count) {
    Threads *pool = aligned_alloc(64, sizeof *pool);
    if (!pool) return NULL;
    memset(pool, 0, sizeof *pool);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->changed, NULL);
    sigset_t all, before; /* signals belong to the host's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->count = 1; pool->count < count; pool->count++) {
        Worker *worker = &pool->workers[pool->count];
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, serve, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool;
}

void stop_threads(Threads *pool) {
    atomic_store(&pool->stopping, true);
    atomic_fetch_add(&pool->generation, 1);
    wake(pool);
    for (int i = 1; i < pool->count; i++) pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
