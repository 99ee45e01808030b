/* `lru` and `frequency`: counting a use, and choosing a victim. */
#include "policy.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static void scale_back(double *sums, i64 count, double growth) {
    for (i64 i = 0; i < count; i++) {
        sums[i] /= growth;
        if (sums[i] < 1e-100) sums[i] = 0; /* subnormal numbers are slow */
    }
}

void policy_use(Policy *policy, i64 layer, const int32_t *experts, i64 count) {
    i64 base = layer * policy->per_layer;
    if (!policy->period) {
        for (i64 i = 0; i < count; i++) policy->heat[base + experts[i]] = ++policy->clock;
        return;
    }
    i64 averages = policy->averages, per_layer = policy->per_layer;
    double *sums = policy->sums + base * averages;
    if (policy->age[layer] == policy->period) {
        policy->age[layer] = 0;
        for (i64 k = 0; k < averages; k++)
            scale_back(sums + k * per_layer, per_layer, policy->growth[policy->period * averages + k]);
    }
    const double *gains = policy->gains + ++policy->age[layer] * averages;
    policy->changed[layer] = true;
    for (i64 k = 0; k < averages; k++)
        for (i64 i = 0; i < count; i++) sums[k * per_layer + experts[i]] += gains[k];
}

/* Finds the layer's candidate: the one least likely to be used. Ties go to the lower number. */
static void nominate(Policy *policy, const double *barred, i64 layer) {
    i64 averages = policy->averages, per_layer = policy->per_layer, base = layer * per_layer;
    const double *growth = policy->growth + policy->age[layer] * averages;
    double *restrict mixed = policy->mixed; /* in the units of the last average */
    memcpy(mixed, barred + base, per_layer * sizeof *mixed);
    for (i64 k = 0; k < averages; k++) {
        const double *sums = policy->sums + base * averages + k * per_layer;
        double scale = growth[averages - 1] / growth[k];
        if (policy->mixes_roots)
            for (i64 i = 0; i < per_layer; i++) mixed[i] += sqrt(sums[i] * scale);
        else
            for (i64 i = 0; i < per_layer; i++) mixed[i] += sums[i] * scale;
    }
    double least = INFINITY;
    policy->coldest[layer] = -1;
    for (i64 i = 0; i < per_layer; i++) {
        if (mixed[i] < least) {
            least = mixed[i];
            policy->coldest[layer] = base + i;
        }
    }
    policy->waits[layer] = growth[averages - 1] / ((policy->mixes_roots ? least * least : least) + 1e-12);
    policy->changed[layer] = false;
}

static i64 longest_wait(Policy *policy, const double *barred, const i64 *class_of_layer, i64 layer) {
    i64 victim = -1;
    double longest = 0;
    for (i64 other = 0; other < policy->layers; other++) {
        if (class_of_layer[other] != class_of_layer[layer]) continue;
        if (policy->changed[other]) nominate(policy, barred, other);
        i64 layers_until = (other - layer - 1 + policy->layers) % policy->layers + 1;
        double wait = policy->waits[other] + (double)layers_until / policy->layers;
        if (policy->coldest[other] >= 0 && wait > longest) {
            longest = wait;
            victim = policy->coldest[other];
        }
    }
    return victim;
}

static i64 least_heat(Policy *policy, const double *barred, const i64 *class_of_layer, i64 layer) {
    i64 victim = -1;
    double least = INFINITY;
    for (i64 other = 0; other < policy->layers; other++) {
        if (class_of_layer[other] != class_of_layer[layer]) continue;
        for (i64 number = other * policy->per_layer; number < (other + 1) * policy->per_layer; number++) {
            if (policy->heat[number] + barred[number] >= least) continue;
            least = policy->heat[number];
            victim = number;
        }
    }
    return victim;
}

i64 policy_victim(Policy *policy, const double *barred, const i64 *class_of_layer, i64 layer) {
    return (policy->period ? longest_wait : least_heat)(policy, barred, class_of_layer, layer);
}

static PyObject *use(Policy *policy, PyObject *arguments) {
    i64 layer;
    Py_buffer experts;
    if (!PyArg_ParseTuple(arguments, "Ly*", &layer, &experts)) return NULL;
    const int32_t *ids = experts.buf;
    i64 count = experts.len / sizeof *ids;
    bool valid = 0 <= layer && layer < policy->layers;
    for (i64 i = 0; i < count; i++) valid &= 0 <= ids[i] && ids[i] < policy->per_layer;
    if (valid) policy_use(policy, layer, ids, count);
    PyBuffer_Release(&experts);
    return valid ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "No such layer or expert");
}

static PyObject *victim(Policy *policy, PyObject *arguments) {
    i64 layer;
    Py_buffer barred, classes;
    if (!PyArg_ParseTuple(arguments, "y*y*L", &barred, &classes, &layer)) return NULL;
    bool valid = 0 <= layer && layer < policy->layers && barred.len == policy->layers * policy->per_layer * 8
        && classes.len == policy->layers * 8;
    i64 number = valid ? policy_victim(policy, barred.buf, classes.buf, layer) : -1;
    PyBuffer_Release(&barred);
    PyBuffer_Release(&classes);
    return number >= 0 ? PyLong_FromLongLong(number) : PyErr_Format(PyExc_ValueError, "No expert can be evicted");
}

static void policy_free(Policy *policy) {
    for (int i = 0; i < 8; i++) PyBuffer_Release(&policy->buffers[i]);
    free(policy->mixed);
    free_object(policy);
}

static PyObject *policy_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    Policy *policy = (Policy *)PyType_GenericAlloc(type, 0);
    if (!policy) return NULL;
    Py_buffer *b = policy->buffers;
    if (PyArg_ParseTuple(arguments, "w*w*|w*w*y*y*w*w*p", &b[0], &b[1], &b[2], &b[3], &b[4], &b[5], &b[6], &b[7],
                         &policy->mixes_roots)) {
        policy->heat = b[0].buf;
        policy->changed = b[1].buf;
        policy->sums = b[2].buf;
        policy->age = b[3].buf;
        policy->growth = b[4].buf;
        policy->gains = b[5].buf;
        policy->coldest = b[6].buf;
        policy->waits = b[7].buf;
        i64 layers = policy->layers = b[1].len;
        policy->per_layer = layers ? b[0].len / 8 / layers : 0;
        i64 averages = policy->averages = b[0].len ? b[2].len / b[0].len : 0;
        policy->period = averages ? b[4].len / 8 / averages - 1 : 0;
        policy->mixed = malloc(b[0].len / (layers ? layers : 1));
        bool is_whole = policy->mixed && policy->period > 0 && b[5].len == b[4].len && b[3].len == layers * 8
            && b[6].len == layers * 8 && b[7].len == layers * 8;
        if (policy->per_layer && (!averages || is_whole)) return (PyObject *)policy;
        PyErr_SetString(PyExc_ValueError, "A policy's arrays do not fit each other");
    }
    Py_DECREF(policy);
    return NULL;
}

static PyMethodDef METHODS[] = {
    {"use", (PyCFunction)use, METH_VARARGS, NULL},
    {"victim", (PyCFunction)victim, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot SLOTS[] = {{Py_tp_new, policy_new}, {Py_tp_dealloc, policy_free}, {Py_tp_methods, METHODS}, {0, NULL}};
PyType_Spec POLICY_SPEC = {"_store.Policy", sizeof(Policy), 0, Py_TPFLAGS_DEFAULT, SLOTS};
