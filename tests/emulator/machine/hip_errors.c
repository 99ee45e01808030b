/* HIP's errors, and the counters of the stand-in. */
#include "hip.h"

#include <stdio.h>

_Atomic int live, graphs, graph_launches, driver_kib;
_Atomic int sleeping_waits, spinning_waits, hidden_waits, spinning_streams, gil_releases;
_Thread_local int last_error;
void (*on_refusal)(const char *what); /* set by hip.py */
int (*holds_gil)(void);               /* likewise */

void enter(void) {
    if (holds_gil && !holds_gil()) gil_releases++;
}

/* A refusal is the caller's fault, so it is reported even if the caller ignores the error. */
hipError_t refuse(const char *call, hipError_t error, const char *why) {
    char what[256];
    snprintf(what, sizeof what, "%s was refused with error %d: %s", call, error, why);
    on_refusal(what);
    return last_error = error;
}

bool is_set_to(const char *variable, const char *value) {
    const char *setting = getenv(variable);
    return setting && !strcmp(setting, value);
}

hipError_t hipGetLastError(void) {
    enter();
    hipError_t error = last_error;
    last_error = hipSuccess;
    return error;
}

const char *hipGetErrorString(hipError_t error) {
    if (error == hipErrorLaunchFailure) return "the launch failed";
    return error == hipErrorIllegalAddress ? "illegal address" : "refused";
}
