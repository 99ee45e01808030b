// Preloaded by gil.py. CPython signals one condition variable each time a thread drops the GIL.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>

static pthread_cond_t *gil;
static __thread int is_watching;
static __thread long releases;

void gil_watch_next(void) { is_watching = 1; }

long gil_releases(void) { return releases; }

int pthread_cond_signal(pthread_cond_t *condition) {
    static int (*signal_it)(pthread_cond_t *);
    if (!signal_it) signal_it = dlsym(RTLD_NEXT, "pthread_cond_signal");
    if (is_watching) gil = condition;
    is_watching = 0;
    releases += condition == gil;
    return signal_it(condition);
}
