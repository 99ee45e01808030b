/* The parts of an eviction policy that every decode step needs. policies.py explains them. */
#pragma once
#include "store.h"

typedef struct {
    PyObject_HEAD
    i64 layers, per_layer;
    i64 clock;      /* uses so far, under `lru` */
    i64 period;     /* of `frequency`; 0 under `lru` */
    double *heat;   /* [layers * per_layer]: the last use, under `lru` */
    char *changed;  /* [layers]: whether its candidate must be found again */
    /* Only for `frequency` */
    i64 averages;
    int mixes_roots;
    double *sums;   /* [layers, averages, per_layer] */
    i64 *age;       /* [layers] */
    const double *growth, *gains; /* [period + 1, averages] */
    double *mixed;  /* [per_layer]: scratch */
    i64 *coldest;   /* [layers]: each one's candidate for eviction */
    double *waits;  /* [layers]: the tokens until that candidate's next use */
    Py_buffer buffers[8];
} Policy;

void policy_use(Policy *policy, i64 layer, const int32_t *experts, i64 count);
/* The number of the expert that makes room for one of `layer`, or -1 if all are barred. */
i64 policy_victim(Policy *policy, const double *barred, const i64 *class_of_layer, i64 layer);
