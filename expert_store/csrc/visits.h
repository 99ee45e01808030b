/* What a backend's decode loop may ask of the expert cache without the GIL. A visit is one
   layer's use of its routed experts. `Visits.interface()` gives this struct in a capsule. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define VISITS_CAPSULE "dsv41_stream.visits"

typedef enum {
    EXPERTS_READY, /* `slot_of` names the experts to run now */
    VISIT_DONE,
    VISIT_STALLED /* a read is slow or has failed, and Python must go on */
} VisitStatus;

/* Routes, as [rows, top_k] with `pitch` values from row to row. */
typedef struct {
    int64_t rows, top_k, pitch;
    const int32_t *experts;
    const int32_t *guesses; /* the next layer's predicted experts, or NULL */
    const float *guess_weights;
} Routes;

typedef struct VisitsInterface {
    /* Starts the reads of the misses, and of one guess. False, with nothing changed, if only
       Python can serve this visit. */
    bool (*begin)(struct VisitsInterface *, int64_t layer, const Routes *routes);
    /* Waits for experts that have not run yet. Sets their slots in `slot_of`, and -1 for all others. */
    VisitStatus (*next)(struct VisitsInterface *, int32_t *slot_of, int64_t experts);
    /* Call before returning to Python: waits for the last guess's read. False if it has stalled. */
    bool (*settle)(struct VisitsInterface *);
} VisitsInterface;
