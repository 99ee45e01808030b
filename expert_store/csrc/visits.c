/* The usual visit of a decode step: it does to the cache's arrays what fetch.py, guesses.py and
   cache.py would, so that a replay finds the same victims. visits.py takes over whatever is unusual. */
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
#define WHOLE 1024 /* these two as in mirrors.py */
#define MOST_WAYS 4
#define FULL_TRUST 65536 /* and these as in guesses.py */
#define TRUST_MEMORY 64
#define GUESS MOST_MISSES /* its place among the jobs */

typedef struct { i64 file, offset, size; } Part; /* of expert 0; the others follow it */
typedef struct { i64 fd, size, mtime_ns, ctime_ns, share_end; } PackedSource; /* a file has `ways` of them */
typedef struct { int32_t expert, slot; bool has_run; } Miss;
typedef struct { i64 number, was_read, trust; } Guess;
typedef struct { int32_t prefetched, has_guesses, read; } GuessOutcome; /* `VisitLog.outcomes` */

/* The arguments of `Visits`. */
enum {
    SLOT_OF, NUMBER_IN, BARRED, CLASS_OF_LAYER, ARENA, SLOT_TABLE, SLOT_STARTS, LAYER_PARTS,
    SOURCES, FREE_SLOTS, CLASSES, LAST_GUESS, LOG_ROUTES, LOG_MISSED, LOG_SECONDS, LOG_GUESSES,
    LOG_OUTCOMES, BUFFERS
};
typedef struct { i64 capacity, free_start, free_count; } SizeClass;

typedef struct {
    PyObject_HEAD
    VisitsInterface interface;
    Policy *policy;
    Queue *queue;
    PyObject *tasks;
    Job *jobs[MOST_MISSES + 1][PARTS * MOST_WAYS];
    i64 ways;   /* the drives that share a read */
    i64 pieces; /* of an expert: PARTS * ways */
    i64 unsettled; /* the number of a guessed expert whose read has not been seen to end, or EMPTY */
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

static const PackedSource *sources_of(Visits *visits, i64 layer, int part) {
    return ARRAY(PackedSource, SOURCES) + ARRAY(Part, LAYER_PARTS)[layer * PARTS + part].file * visits->ways;
}

static SizeClass *class_of(Visits *visits, i64 layer) { return &ARRAY(SizeClass, CLASSES)[ARRAY(i64, CLASS_OF_LAYER)[layer]]; }

static bool can_read(Visits *visits, i64 layer) {
    for (int part = 0; part < PARTS; part++)
        for (i64 way = 0; way < visits->ways; way++)
            if (sources_of(visits, layer, part)[way].fd < 0) return false;
    pthread_mutex_lock(&visits->queue->lock);
    bool is_due_a_check = visits->queue->bytes_read >= visits->queue->check_at;
    pthread_mutex_unlock(&visits->queue->lock);
    return !is_due_a_check;
}

/* A free slot, or else a victim's. */
static int32_t take_slot(Visits *visits, i64 layer) {
    SizeClass *size_class = class_of(visits, layer);
    if (size_class->free_count) return ARRAY(int32_t, FREE_SLOTS)[size_class->free_start + --size_class->free_count];
    Policy *policy = visits->policy;
    i64 victim = policy_victim(policy, ARRAY(double, BARRED), ARRAY(i64, CLASS_OF_LAYER), layer);
    int32_t slot = ARRAY(int32_t, SLOT_OF)[victim];
    ARRAY(int32_t, SLOT_OF)[victim] = EMPTY;
    ARRAY(double, BARRED)[victim] = INFINITY;
    policy->changed[victim / policy->per_layer] = true;
    visits->evictions++;
    return slot;
}

/* As `SlotArena.fill`, and `split` of mirrors.py. */
static void fill(Visits *visits, i64 layer, int32_t expert, int32_t slot, Job **jobs) {
    i64 start = ARRAY(i64, SLOT_STARTS)[slot], page = visits->page;
    pthread_mutex_lock(&visits->queue->lock);
    for (int column = 0; column < PARTS; column++) {
        const Part *part = &ARRAY(Part, LAYER_PARTS)[layer * PARTS + column];
        i64 offset = part->offset + expert * part->size;
        i64 lead = offset % page, end = lead + part->size;
        i64 pages = (end + page - 1) / page;
        for (i64 way = 0, first = 0; way < visits->ways; way++) {
            const PackedSource *source = &sources_of(visits, layer, column)[way];
            i64 last = pages * source->share_end / WHOLE * page;
            Job *job = *jobs++;
            job->state = DONE;
            if (last <= first) continue;
            job->source = (Source){source->fd, source->size, source->mtime_ns, source->ctime_ns};
            job->offset = offset - lead + first;
            job->length = last - first;
            job->needed = (last < end ? last : end) - first;
            job->counted = job->needed - (first ? 0 : lead);
            job->target = ARRAY(char, ARENA) + start + first;
            if (start + last > visits->buffers[ARENA].len) job->source.fd = -1;
            enqueue(job);
            first = last;
        }
        ARRAY(i64, SLOT_TABLE)[slot * PARTS + column] = start + lead;
        start += pages * page;
    }
    pthread_mutex_unlock(&visits->queue->lock);
    for (i64 i = 0; i < visits->pieces; i++) pthread_cond_signal(&visits->queue->has_work);
}

/* Gives an expert a slot and starts its reads. It stays barred from eviction. */
static int32_t admit(Visits *visits, i64 layer, int32_t expert, Job **jobs) {
    i64 number = layer * visits->policy->per_layer + expert;
    int32_t slot = take_slot(visits, layer);
    ARRAY(int32_t, SLOT_OF)[number] = slot;
    ARRAY(int32_t, NUMBER_IN)[slot] = number;
    fill(visits, layer, expert, slot, jobs);
    return slot;
}

/* These two need the queue's lock. */
static void wait_for_expert(Visits *visits, Job **jobs, i64 deadline) {
    for (i64 i = 0; i < visits->pieces; i++) wait_for(jobs[i], deadline);
}

static bool has_arrived(Visits *visits, Job **jobs) {
    for (i64 i = 0; i < visits->pieces; i++)
        if (jobs[i]->state != DONE) return false;
    return true;
}

static bool settle(VisitsInterface *interface) {
    Visits *visits = owner(interface);
    if (visits->unsettled == EMPTY) return true;
    i64 began = now();
    pthread_mutex_lock(&visits->queue->lock);
    wait_for_expert(visits, visits->jobs[GUESS], began + PATIENCE_NS);
    if (has_arrived(visits, visits->jobs[GUESS])) visits->unsettled = EMPTY;
    pthread_mutex_unlock(&visits->queue->lock);
    visits->waited_ns += now() - began;
    return visits->unsettled == EMPTY;
}

/* As `judge_guess`. Returns the expert that was prefetched for this visit, or EMPTY. */
static int32_t judge_guess(Visits *visits, const int32_t *experts, i64 count) {
    Guess *guess = ARRAY(Guess, LAST_GUESS);
    i64 number = guess->number, per_layer = visits->policy->per_layer;
    guess->number = EMPTY;
    if (number == EMPTY || number / per_layer != visits->layer) return EMPTY;
    bool is_right = false;
    for (i64 i = 0; i < count; i++) is_right |= experts[i] == number % per_layer;
    guess->trust += is_right * FULL_TRUST / TRUST_MEMORY - guess->trust / TRUST_MEMORY;
    return is_right && guess->was_read && ARRAY(int32_t, SLOT_OF)[number] != EMPTY ? number % per_layer : EMPTY;
}

/* As `rank_guesses` and `make_guess`. Returns the expert that it reads, or EMPTY. */
static int32_t make_guess(Visits *visits, const Routes *routes) {
    i64 layer = visits->layer + 1, per_layer = visits->policy->per_layer, count = routes->rows * routes->top_k;
    int32_t *logged = ARRAY(int32_t, LOG_GUESSES) + 2 * (visits->routes_logged - count); /* ids, then weights */
    double totals[MOST_EXPERTS];
    for (i64 expert = 0; expert < per_layer; expert++) totals[expert] = -1;
    for (i64 i = 0; i < count; i++) {
        i64 at = i / routes->top_k * routes->pitch + i % routes->top_k;
        int32_t expert = logged[i] = routes->guesses[at];
        float weight = routes->guess_weights[at];
        memcpy(logged + count + i, &weight, sizeof weight);
        if (expert >= 0 && expert < per_layer) totals[expert] = fmax(totals[expert], 0) + (weight > 0 ? weight : 0);
    }
    int32_t best = EMPTY;
    for (int32_t expert = 0; expert < per_layer; expert++)
        if (totals[expert] > (best == EMPTY ? -1 : totals[best]) && ARRAY(int32_t, SLOT_OF)[layer * per_layer + expert] == EMPTY)
            best = expert;
    if (best == EMPTY || class_of(visits, layer)->capacity <= 2 * (visits->resident_count + visits->miss_count)) return EMPTY;

    Guess *guess = ARRAY(Guess, LAST_GUESS);
    guess->number = layer * per_layer + best;
    guess->was_read = 2 * guess->trust >= FULL_TRUST;
    if (!guess->was_read) return EMPTY;
    admit(visits, layer, best, visits->jobs[GUESS]);
    visits->unsettled = guess->number;
    ARRAY(double, BARRED)[guess->number] = 0;
    visits->policy->changed[layer] = true;
    return best;
}

static void bar_residents(Visits *visits, double bar) {
    double *barred = ARRAY(double, BARRED) + visits->layer * visits->policy->per_layer;
    for (i64 i = 0; i < visits->resident_count; i++) barred[visits->resident[i]] = bar;
    visits->policy->changed[visits->layer] = true;
}

static void start_reads(Visits *visits, const Routes *routes, GuessOutcome *outcome) {
    i64 base = visits->layer * visits->policy->per_layer;
    bar_residents(visits, INFINITY);
    for (i64 i = 0; i < visits->miss_count; i++) {
        Miss *miss = &visits->misses[i];
        miss->slot = admit(visits, visits->layer, miss->expert, visits->jobs[i]);
        ARRAY(int32_t, LOG_MISSED)[visits->done * MOST_MISSES + i] = miss->expert;
    }
    if (outcome->has_guesses) outcome->read = make_guess(visits, routes);
    /* No victim is chosen before the visit ends, so none of its experts needs a bar any more. */
    bar_residents(visits, 0);
    for (i64 i = 0; i < visits->miss_count; i++) ARRAY(double, BARRED)[base + visits->misses[i].expert] = 0;
}

static void add_miss(Visits *visits, int32_t expert) {
    i64 place = visits->miss_count++;
    for (; place && visits->misses[place - 1].expert > expert; place--) visits->misses[place] = visits->misses[place - 1];
    visits->misses[place] = (Miss){.expert = expert};
}

static bool begin(VisitsInterface *interface, int64_t layer, const Routes *given) {
    Visits *visits = owner(interface);
    Policy *policy = visits->policy;
    i64 rows = given->rows, top_k = given->top_k, count = rows * top_k;
    bool can_log = visits->done < LENGTH(double, LOG_SECONDS) && visits->routes_logged + count <= LENGTH(int32_t, LOG_ROUTES);
    if (visits->is_open || !can_log || layer < 0 || layer >= policy->layers || policy->per_layer > MOST_EXPERTS) return false;
    if (!settle(interface)) return false;

    int32_t *routes = ARRAY(int32_t, LOG_ROUTES) + visits->routes_logged;
    for (i64 row = 0; row < rows; row++) memcpy(routes + row * top_k, given->experts + row * given->pitch, top_k * sizeof *routes);
    int32_t experts[MOST_EXPERTS];
    i64 found = distinct(routes, count, policy->per_layer, rows == 1, experts);
    if (found < 0 || found > class_of(visits, layer)->capacity) return false;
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
    GuessOutcome *outcome = &ARRAY(GuessOutcome, LOG_OUTCOMES)[visits->done];
    bool has_guesses = given->guesses && layer + 1 < policy->layers && can_read(visits, layer + 1);
    *outcome = (GuessOutcome){judge_guess(visits, experts, found), has_guesses, EMPTY};
    if (visits->miss_count || has_guesses) start_reads(visits, given, outcome);
    return true;
}

static VisitStatus next(VisitsInterface *interface, int32_t *slot_of, int64_t experts) {
    Visits *visits = owner(interface);
    i64 first = 0;
    while (first < visits->miss_count && visits->misses[first].has_run) first++;
    if (!visits->resident_count && first == visits->miss_count) {
        i64 time = now();
        visits->misses_done += visits->miss_count + (ARRAY(GuessOutcome, LOG_OUTCOMES)[visits->done].prefetched != EMPTY);
        ARRAY(double, LOG_SECONDS)[visits->done++] = (time - visits->lap) * 1e-9;
        visits->lap = time;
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
    wait_for_expert(visits, visits->jobs[first], began + PATIENCE_NS);
    for (i64 i = first; i < visits->miss_count && has_arrived(visits, visits->jobs[i]); i++) {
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
    return Py_BuildValue("LLdLLLL", visits->done, visits->misses_done, visits->waited_ns * 1e-9, visits->evictions,
                         open_layer, have_run, visits->unsettled);
}

static void hand_over(Visits *visits) {
    if (!visits->is_open && visits->unsettled == EMPTY) return;
    pthread_mutex_lock(&visits->queue->lock);
    for (i64 piece = 0; piece < visits->pieces; piece++) {
        for (i64 i = 0; visits->is_open && i < visits->miss_count; i++) keep_job(visits->jobs[i][piece]);
        if (visits->unsettled != EMPTY) keep_job(visits->jobs[GUESS][piece]);
    }
    pthread_mutex_unlock(&visits->queue->lock);
    visits->is_open = false;
    visits->unsettled = EMPTY;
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
        && LENGTH(int32_t, LOG_MISSED) >= LENGTH(double, LOG_SECONDS) * MOST_MISSES
        && LENGTH(GuessOutcome, LOG_OUTCOMES) >= LENGTH(double, LOG_SECONDS) && LENGTH(Guess, LAST_GUESS) == 1
        && LENGTH(int32_t, LOG_GUESSES) >= 2 * LENGTH(int32_t, LOG_ROUTES) && 0 < visits->ways && visits->ways <= MOST_WAYS;
    for (i64 i = 0; fit && i < layers; i++)
        fit = (uint64_t)ARRAY(i64, CLASS_OF_LAYER)[i] < (uint64_t)LENGTH(SizeClass, CLASSES);
    for (i64 i = 0; fit && i < layers * PARTS; i++)
        fit = (uint64_t)ARRAY(Part, LAYER_PARTS)[i].file < (uint64_t)(LENGTH(PackedSource, SOURCES) / visits->ways);
    for (i64 i = 0; fit && i < LENGTH(SizeClass, CLASSES); i++) {
        const SizeClass *each = &ARRAY(SizeClass, CLASSES)[i];
        fit = each->free_start >= 0 && each->free_count >= 0 && each->free_start + each->free_count <= LENGTH(int32_t, FREE_SLOTS);
    }
    return fit;
}

static bool borrow_jobs(Visits *visits) {
    visits->pieces = PARTS * visits->ways;
    if (PyTuple_Size(visits->tasks) != (MOST_MISSES + 1) * visits->pieces) return false;
    for (int i = 0; i < (MOST_MISSES + 1) * visits->pieces; i++) {
        Job *job = (Job *)PyTuple_GetItem(visits->tasks, i);
        if (!PyObject_TypeCheck((PyObject *)job, job_type)) return false;
        if (job->queue ? job->queue != visits->queue || !job->is_borrowed : job->read != NULL) return false;
        if (!job->queue) job->queue = (Queue *)Py_NewRef((PyObject *)visits->queue);
        job->is_borrowed = true;
        job->read = read_extent;
        visits->jobs[i / visits->pieces][i % visits->pieces] = job;
    }
    return true;
}

static PyObject *visits_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    Visits *visits = (Visits *)PyType_GenericAlloc(type, 0);
    if (!visits) return NULL;
    visits->unsettled = EMPTY;
    PyObject *policy, *queue, *tasks, *arrays;
    bool ready = PyArg_ParseTuple(arguments, "O!O!O!LLO!", policy_type, &policy, queue_type, &queue, &PyTuple_Type, &tasks,
                                  &visits->page, &visits->ways, &PyTuple_Type, &arrays);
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
        visits->interface = (VisitsInterface){begin, next, settle};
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
