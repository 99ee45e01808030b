/* The usual visit of a decode step: it does to the cache's arrays what fetch.py and cache.py would,
   so that a replay finds the same victims. visits.py sets it up, and takes over whatever is unusual. */
#include "visits.h"

#include <math.h>
#include <stddef.h>
#include <string.h>

#include "policy.h"
#include "queue.h"

#define PARTS 3         /* gate, up and down */
#define MOST_MISSES 15  /* with the resident experts, DECODE_DEPTH leases of fetch.py */
#define MOST_EXPERTS 1024
#define PATIENCE_NS 100000000 /* for a read, after which Python looks at `cancel` */
#define EMPTY (-1)

typedef struct { i64 file, offset, size; } Part; /* of expert 0; the others follow it */
typedef struct { i64 fd, size, mtime_ns, ctime_ns; } PackedSource;
typedef struct { int32_t expert, slot; bool has_run; } Miss;

/* The arguments of `Visits`. */
enum {
    SLOT_OF, NUMBER_IN, BARRED, CLASS_OF_LAYER, ARENA, SLOT_TABLE, SLOT_STARTS, LAYER_PARTS,
    SOURCES, FREE_SLOTS, CLASSES, LOG_ROUTES, LOG_MISSED, LOG_SECONDS, BUFFERS
};
typedef struct { i64 capacity, free_start, free_count; } SizeClass;

typedef struct {
    PyObject_HEAD
    VisitsInterface interface;
    Policy *policy;
    Queue *queue;
    PyObject *tasks;
    Job *jobs[MOST_MISSES][PARTS];
    Py_buffer buffers[BUFFERS];
    i64 page;

    i64 done; /* visits */
    i64 misses_done;
    i64 routes_logged;
    i64 evictions;
    i64 waited_ns;
    i64 lap;

    bool is_open; /* the visit under way */
    i64 layer;
    int32_t resident[MOST_EXPERTS];
    i64 resident_count; /* 0 once they have run */
    Miss misses[MOST_MISSES];
    i64 miss_count;
} Visits;

#define ARRAY(type, name) ((type *)visits->buffers[name].buf)
#define LENGTH(type, name) (visits->buffers[name].len / (i64)sizeof(type))

static Visits *owner(VisitsInterface *interface) { return (Visits *)((char *)interface - offsetof(Visits, interface)); }

/* The distinct experts in the order in which fetch.py gets them. -1 for an id out of range. */
static i64 distinct(const int32_t *routes, i64 count, i64 per_layer, bool keep_order, int32_t *experts) {
    bool is_chosen[MOST_EXPERTS];
    memset(is_chosen, 0, per_layer);
    i64 found = 0;
    for (i64 i = 0; i < count; i++) {
        if (routes[i] < 0 || routes[i] >= per_layer) return -1;
        if (!is_chosen[routes[i]]) experts[found++] = routes[i];
        is_chosen[routes[i]] = true;
    }
    for (int32_t expert = 0, place = 0; !keep_order && expert < per_layer; expert++)
        if (is_chosen[expert]) experts[place++] = expert;
    return found;
}

static bool can_read(Visits *visits, i64 layer) {
    for (int part = 0; part < PARTS; part++)
        if (ARRAY(PackedSource, SOURCES)[ARRAY(Part, LAYER_PARTS)[layer * PARTS + part].file].fd < 0) return false;
    pthread_mutex_lock(&visits->queue->lock);
    bool is_due_a_check = visits->queue->bytes_read >= visits->queue->check_at;
    pthread_mutex_unlock(&visits->queue->lock);
    return !is_due_a_check;
}

/* A free slot, or else a victim's. */
static int32_t take_slot(Visits *visits, SizeClass *size_class) {
    if (size_class->free_count) return ARRAY(int32_t, FREE_SLOTS)[size_class->free_start + --size_class->free_count];
    Policy *policy = visits->policy;
    i64 victim = policy_victim(policy, ARRAY(double, BARRED), ARRAY(i64, CLASS_OF_LAYER), visits->layer);
    int32_t slot = ARRAY(int32_t, SLOT_OF)[victim];
    ARRAY(int32_t, SLOT_OF)[victim] = EMPTY;
    ARRAY(double, BARRED)[victim] = INFINITY;
    policy->changed[victim / policy->per_layer] = true;
    visits->evictions++;
    return slot;
}

/* As `SlotArena.fill`. */
static void fill(Visits *visits, const Miss *miss, Job **jobs) {
    i64 start = ARRAY(i64, SLOT_STARTS)[miss->slot];
    pthread_mutex_lock(&visits->queue->lock);
    for (int column = 0; column < PARTS; column++) {
        const Part *part = &ARRAY(Part, LAYER_PARTS)[visits->layer * PARTS + column];
        const PackedSource *source = &ARRAY(PackedSource, SOURCES)[part->file];
        i64 offset = part->offset + miss->expert * part->size;
        i64 lead = offset % visits->page;
        Job *job = jobs[column];
        job->source = (Source){source->fd, source->size, source->mtime_ns, source->ctime_ns};
        job->offset = offset - lead;
        job->needed = lead + part->size;
        job->counted = part->size;
        job->target = ARRAY(char, ARENA) + start;
        job->length = (job->needed + visits->page - 1) / visits->page * visits->page;
        if (start + job->length > visits->buffers[ARENA].len) job->source.fd = -1;
        ARRAY(i64, SLOT_TABLE)[miss->slot * PARTS + column] = start + lead;
        start += job->length;
        enqueue(job);
    }
    pthread_mutex_unlock(&visits->queue->lock);
    for (int column = 0; column < PARTS; column++) pthread_cond_signal(&visits->queue->has_work);
}

static void bar_residents(Visits *visits, double bar) {
    double *barred = ARRAY(double, BARRED) + visits->layer * visits->policy->per_layer;
    for (i64 i = 0; i < visits->resident_count; i++) barred[visits->resident[i]] = bar;
    visits->policy->changed[visits->layer] = true;
}

static void admit_misses(Visits *visits, SizeClass *size_class) {
    i64 base = visits->layer * visits->policy->per_layer;
    bar_residents(visits, INFINITY);
    for (i64 i = 0; i < visits->miss_count; i++) {
        Miss *miss = &visits->misses[i];
        miss->slot = take_slot(visits, size_class);
        ARRAY(int32_t, SLOT_OF)[base + miss->expert] = miss->slot;
        ARRAY(int32_t, NUMBER_IN)[miss->slot] = base + miss->expert;
        ARRAY(int32_t, LOG_MISSED)[visits->done * MOST_MISSES + i] = miss->expert;
        fill(visits, miss, visits->jobs[i]);
    }
    /* No victim is chosen before the visit ends, so none of its experts needs a bar any more. */
    bar_residents(visits, 0);
    for (i64 i = 0; i < visits->miss_count; i++) ARRAY(double, BARRED)[base + visits->misses[i].expert] = 0;
}

static void add_miss(Visits *visits, int32_t expert) {
    i64 place = visits->miss_count++;
    for (; place && visits->misses[place - 1].expert > expert; place--) visits->misses[place] = visits->misses[place - 1];
    visits->misses[place] = (Miss){.expert = expert};
}

static bool begin(VisitsInterface *interface, int64_t layer, const int32_t *rows_of_routes, int64_t rows, int64_t top_k,
                  int64_t pitch) {
    Visits *visits = owner(interface);
    Policy *policy = visits->policy;
    i64 count = rows * top_k;
    bool can_log = visits->done < LENGTH(double, LOG_SECONDS) && visits->routes_logged + count <= LENGTH(int32_t, LOG_ROUTES);
    if (visits->is_open || !can_log || layer < 0 || layer >= policy->layers || policy->per_layer > MOST_EXPERTS) return false;

    int32_t *routes = ARRAY(int32_t, LOG_ROUTES) + visits->routes_logged;
    for (i64 row = 0; row < rows; row++) memcpy(routes + row * top_k, rows_of_routes + row * pitch, top_k * sizeof *routes);
    int32_t experts[MOST_EXPERTS];
    i64 found = distinct(routes, count, policy->per_layer, rows == 1, experts);
    SizeClass *size_class = &ARRAY(SizeClass, CLASSES)[ARRAY(i64, CLASS_OF_LAYER)[layer]];
    if (found < 0 || found > size_class->capacity) return false;
    visits->resident_count = visits->miss_count = 0;
    for (i64 i = 0; i < found; i++) {
        if (ARRAY(int32_t, SLOT_OF)[layer * policy->per_layer + experts[i]] != EMPTY)
            visits->resident[visits->resident_count++] = experts[i];
        else if (visits->miss_count < MOST_MISSES) add_miss(visits, experts[i]);
        else return false;
    }
    if (visits->miss_count && !can_read(visits, layer)) return false;

    visits->is_open = true;
    visits->layer = layer;
    visits->routes_logged += count;
    memset(ARRAY(int32_t, LOG_MISSED) + visits->done * MOST_MISSES, EMPTY, MOST_MISSES * sizeof(int32_t));
    policy_use(policy, layer, experts, found);
    if (visits->miss_count) admit_misses(visits, size_class);
    return true;
}

static bool has_arrived(Job **jobs) { return jobs[0]->state == DONE && jobs[1]->state == DONE && jobs[2]->state == DONE; }

static VisitStatus next(VisitsInterface *interface, int32_t *slot_of, int64_t experts) {
    Visits *visits = owner(interface);
    i64 first = 0;
    while (first < visits->miss_count && visits->misses[first].has_run) first++;
    if (!visits->resident_count && first == visits->miss_count) {
        i64 time = now();
        ARRAY(double, LOG_SECONDS)[visits->done++] = (time - visits->lap) * 1e-9;
        visits->lap = time;
        visits->misses_done += visits->miss_count;
        visits->is_open = false;
        return VISIT_DONE;
    }

    memset(slot_of, EMPTY, experts * sizeof *slot_of);
    const int32_t *slots = ARRAY(int32_t, SLOT_OF) + visits->layer * visits->policy->per_layer;
    if (visits->resident_count) {
        for (i64 i = 0; i < visits->resident_count; i++)
            if (visits->resident[i] < experts) slot_of[visits->resident[i]] = slots[visits->resident[i]];
        visits->resident_count = 0;
        return EXPERTS_READY;
    }

    i64 began = now();
    pthread_mutex_lock(&visits->queue->lock);
    for (int part = 0; part < PARTS; part++) wait_for(visits->jobs[first][part], began + PATIENCE_NS);
    for (i64 i = first; i < visits->miss_count && has_arrived(visits->jobs[i]); i++) {
        Miss *miss = &visits->misses[i];
        if (miss->expert < experts) slot_of[miss->expert] = miss->slot;
        miss->has_run = true;
    }
    pthread_mutex_unlock(&visits->queue->lock);
    visits->waited_ns += now() - began;
    return visits->misses[first].has_run ? EXPERTS_READY : VISIT_STALLED;
}

static PyObject *visits_interface(Visits *visits, PyObject *unused) {
    return PyCapsule_New(&visits->interface, VISITS_CAPSULE, NULL);
}

static PyObject *visits_outcome(Visits *visits, PyObject *unused) {
    i64 have_run = 0;
    for (i64 i = 0; i < visits->miss_count; i++) have_run += visits->misses[i].has_run;
    i64 open_layer = visits->is_open ? visits->layer : -1;
    return Py_BuildValue("LLdLLL", visits->done, visits->misses_done, visits->waited_ns * 1e-9, visits->evictions,
                         open_layer, have_run);
}

static void hand_over(Visits *visits) {
    if (!visits->is_open) return;
    pthread_mutex_lock(&visits->queue->lock);
    for (i64 i = 0; i < visits->miss_count; i++)
        for (int part = 0; part < PARTS; part++) keep_job(visits->jobs[i][part]);
    pthread_mutex_unlock(&visits->queue->lock);
    visits->is_open = false;
}

static PyObject *visits_hand_over(Visits *visits, PyObject *unused) {
    hand_over(visits);
    return Py_NewRef(Py_None);
}

static void visits_free(Visits *visits) {
    hand_over(visits);
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(&visits->buffers[i]);
    Py_XDECREF((PyObject *)visits->policy);
    Py_XDECREF((PyObject *)visits->queue);
    Py_XDECREF(visits->tasks);
    free_object(visits);
}

static bool arrays_fit(Visits *visits) {
    i64 layers = visits->policy->layers, experts = layers * visits->policy->per_layer;
    i64 slots = LENGTH(int32_t, NUMBER_IN);
    bool fit = visits->page > 0 && LENGTH(int32_t, SLOT_OF) == experts && LENGTH(double, BARRED) == experts
        && LENGTH(i64, CLASS_OF_LAYER) == layers && LENGTH(Part, LAYER_PARTS) == layers * PARTS
        && LENGTH(i64, SLOT_TABLE) == slots * PARTS && LENGTH(i64, SLOT_STARTS) == slots
        && LENGTH(int32_t, LOG_MISSED) >= LENGTH(double, LOG_SECONDS) * MOST_MISSES;
    for (i64 i = 0; fit && i < layers; i++)
        fit = (uint64_t)ARRAY(i64, CLASS_OF_LAYER)[i] < (uint64_t)LENGTH(SizeClass, CLASSES);
    for (i64 i = 0; fit && i < layers * PARTS; i++)
        fit = (uint64_t)ARRAY(Part, LAYER_PARTS)[i].file < (uint64_t)LENGTH(PackedSource, SOURCES);
    for (i64 i = 0; fit && i < LENGTH(SizeClass, CLASSES); i++) {
        const SizeClass *each = &ARRAY(SizeClass, CLASSES)[i];
        fit = each->free_start >= 0 && each->free_count >= 0 && each->free_start + each->free_count <= LENGTH(int32_t, FREE_SLOTS);
    }
    return fit;
}

static bool borrow_jobs(Visits *visits) {
    if (PyTuple_Size(visits->tasks) != MOST_MISSES * PARTS) return false;
    for (int i = 0; i < MOST_MISSES * PARTS; i++) {
        Job *job = (Job *)PyTuple_GetItem(visits->tasks, i);
        if (!PyObject_TypeCheck((PyObject *)job, job_type)) return false;
        if (job->queue ? job->queue != visits->queue || !job->is_borrowed : job->read != NULL) return false;
        if (!job->queue) job->queue = (Queue *)Py_NewRef((PyObject *)visits->queue);
        job->is_borrowed = true;
        job->read = read_extent;
        visits->jobs[i / PARTS][i % PARTS] = job;
    }
    return true;
}

static PyObject *visits_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    Visits *visits = (Visits *)PyType_GenericAlloc(type, 0);
    if (!visits) return NULL;
    PyObject *policy, *queue, *tasks, *arrays;
    bool ready = PyArg_ParseTuple(arguments, "O!O!O!LO!", policy_type, &policy, queue_type, &queue, &PyTuple_Type, &tasks,
                                  &visits->page, &PyTuple_Type, &arrays);
    if (ready) {
        visits->policy = (Policy *)Py_NewRef(policy);
        visits->queue = (Queue *)Py_NewRef(queue);
        visits->tasks = Py_NewRef(tasks);
    }
    for (int i = 0; ready && i < BUFFERS; i++) {
        PyObject *array = PyTuple_GetItem(arrays, i);
        ready = array && !PyObject_GetBuffer(array, &visits->buffers[i], PyBUF_WRITABLE);
    }
    if (ready && arrays_fit(visits) && borrow_jobs(visits)) {
        visits->interface = (VisitsInterface){begin, next};
        visits->lap = now();
        return (PyObject *)visits;
    }
    if (ready) PyErr_SetString(PyExc_ValueError, "The cache's arrays or jobs do not fit each other");
    Py_DECREF(visits);
    return NULL;
}

static PyMethodDef METHODS[] = {
    {"interface", (PyCFunction)visits_interface, METH_NOARGS, NULL},
    {"outcome", (PyCFunction)visits_outcome, METH_NOARGS, NULL},
    {"hand_over", (PyCFunction)visits_hand_over, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot SLOTS[] = {{Py_tp_new, visits_new}, {Py_tp_dealloc, visits_free}, {Py_tp_methods, METHODS}, {0, NULL}};
PyType_Spec VISITS_SPEC = {"_store.Visits", sizeof(Visits), 0, Py_TPFLAGS_DEFAULT, SLOTS};
