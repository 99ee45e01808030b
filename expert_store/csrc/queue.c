/* The readers' queue, with two priorities. Its threads are Python's, but they stay in `serve`, and
   return to Python only with a job that needs it. Nobody asks for the GIL while holding `lock`. */
#include "queue.h"

#include <errno.h>

static _Thread_local Job *own_job; /* the one that this thread runs */

static void push(List *list, Job *job) {
    job->next = NULL;
    *(list->last ? &list->last->next : &list->first) = job;
    list->last = job;
}

static void take_out(List *list, Job *job) {
    Job *before = NULL;
    for (Job *each = list->first; each != job; each = each->next) before = each;
    *(before ? &before->next : &list->first) = job->next;
    if (list->last == job) list->last = before;
}

static List *list_of(Job *job) {
    if (job->state == RUNNING) return &job->queue->running;
    return job->in_background ? &job->queue->background : &job->queue->urgent;
}

/* Moves a job that is queued, running or hung to a later state, and wakes its waiters. */
static void end(Job *job, State state) {
    Queue *queue = job->queue;
    if (job->state != HUNG) take_out(list_of(job), job);
    if (job->state == RUNNING) queue->running_count--;
    job->state = state;
    if (state != HUNG && !job->is_borrowed) push(&queue->ended, job);
    pthread_cond_broadcast(&queue->has_ended);
}

void enqueue(Job *job) {
    job->state = QUEUED;
    push(list_of(job), job);
    if (job->queue->closed) end(job, CANCELLED);
}

void keep_job(Job *job) {
    job->is_borrowed = false;
    if (job->state < DONE) Py_INCREF((PyObject *)job);
}

static void release_buffers(Job *job) {
    for (int i = 0; i < 3; i++) PyBuffer_Release(&job->buffers[i]);
    Py_CLEAR(job->row_cache);
}

/* Unlocks, and with the GIL lets go of the jobs that have ended. */
static void unlock_and_release(Queue *queue) {
    Job *job = queue->ended.first;
    queue->ended = (List){NULL, NULL};
    pthread_mutex_unlock(&queue->lock);
    while (job) {
        Job *next = job->next;
        release_buffers(job);
        Py_DECREF(job);
        job = next;
    }
}

/* Waits for a job. NULL once the queue has closed. */
static Job *start_next(Queue *queue) {
    while (!queue->closed) {
        Job *job = queue->urgent.first;
        if (!job && queue->running_count < queue->background_depth) job = queue->background.first;
        if (job) {
            take_out(list_of(job), job);
            job->state = RUNNING;
            push(&queue->running, job);
            queue->running_count++;
            return own_job = job;
        }
        pthread_cond_wait(&queue->has_work, &queue->lock);
    }
    return NULL;
}

bool read_extent(Job *job) {
    ssize_t count = pread(job->source.fd, job->target, job->length, job->offset);
    return count >= job->needed && is_unchanged(&job->source);
}

void note_progress(void) {
    if (own_job && own_job->reading_since) own_job->reading_since = now();
}

static PyObject *queue_serve(Queue *queue, PyObject *unused) {
    Job *job;
    bool was_read = false;
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&queue->lock);
    while ((job = start_next(queue))) {
        was_read = false;
        bool is_due_a_check = job->read == read_extent && queue->bytes_read >= queue->check_at;
        if (!job->is_borrowed && (!job->read || is_due_a_check)) break;
        job->reading_since = now();
        pthread_mutex_unlock(&queue->lock);
        was_read = job->read(job);
        pthread_mutex_lock(&queue->lock);
        job->reading_since = 0;
        if (was_read) queue->bytes_read += job->counted;
        if (!job->is_borrowed && (!was_read || job->has_callback || job->timed_out)) break;
        end(job, was_read ? DONE : CANCELLED);
    }
    pthread_mutex_unlock(&queue->lock);
    Py_END_ALLOW_THREADS
    return job ? Py_BuildValue("OO", job, was_read ? Py_True : Py_False) : Py_NewRef(Py_None);
}

static PyObject *queue_reading(Queue *queue, PyObject *unused) {
    enum { MOST = 64 };
    Job *jobs[MOST];
    double seconds[MOST];
    int count = 0;
    pthread_mutex_lock(&queue->lock); /* objects are made after it: that may run the collector */
    for (Job *job = queue->running.first; job && count < MOST; job = job->next) {
        i64 since = job->reading_since;
        if (!since || job->is_borrowed) continue;
        jobs[count] = (Job *)Py_NewRef((PyObject *)job);
        seconds[count++] = (now() - since) * 1e-9;
    }
    pthread_mutex_unlock(&queue->lock);
    PyObject *list = PyList_New(count);
    for (int i = 0; i < count; i++) {
        PyObject *pair = list ? Py_BuildValue("Od", jobs[i], seconds[i]) : NULL;
        if (pair) PyList_SetItem(list, i, pair);
        else Py_CLEAR(list);
        Py_DECREF(jobs[i]);
    }
    return list;
}

static PyObject *queue_avoid(Queue *queue, PyObject *arguments) {
    int fd;
    if (!PyArg_ParseTuple(arguments, "i", &fd)) return NULL;
    pthread_mutex_lock(&queue->lock);
    for (int i = 0; i < 2; i++)
        for (Job *job = i ? queue->urgent.first : queue->background.first; job; job = job->next)
            if (job->read && job->source.fd == fd) job->source.fd = -1;
    pthread_mutex_unlock(&queue->lock);
    return Py_NewRef(Py_None);
}

static PyObject *queue_count(Queue *queue, PyObject *arguments) {
    i64 size;
    if (!PyArg_ParseTuple(arguments, "L", &size)) return NULL;
    pthread_mutex_lock(&queue->lock);
    i64 total = queue->bytes_read += size;
    pthread_mutex_unlock(&queue->lock);
    return PyLong_FromLongLong(total);
}

static PyObject *queue_check_at(Queue *queue, PyObject *arguments) {
    i64 total;
    if (!PyArg_ParseTuple(arguments, "L", &total)) return NULL;
    pthread_mutex_lock(&queue->lock);
    queue->check_at = total;
    pthread_mutex_unlock(&queue->lock);
    return Py_NewRef(Py_None);
}

static PyObject *queue_close(Queue *queue, PyObject *unused) {
    pthread_mutex_lock(&queue->lock);
    queue->closed = true;
    while (queue->urgent.first) end(queue->urgent.first, CANCELLED);
    while (queue->background.first) end(queue->background.first, CANCELLED);
    pthread_cond_broadcast(&queue->has_work);
    unlock_and_release(queue);
    return Py_NewRef(Py_None);
}

static PyObject *queue_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    int background_depth;
    if (!PyArg_ParseTuple(arguments, "i", &background_depth)) return NULL;
    Queue *queue = (Queue *)PyType_GenericAlloc(type, 0);
    if (!queue) return NULL;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->has_work, NULL);
    pthread_cond_init(&queue->has_ended, &monotonic);
    queue->background_depth = background_depth;
    queue->check_at = LLONG_MAX;
    return (PyObject *)queue;
}

static bool is_new(Job *job) {
    if (job->state != NEW || job->read) PyErr_SetString(PyExc_RuntimeError, "A job is set up only once");
    return !PyErr_Occurred();
}

static PyObject *job_read_extent(Job *job, PyObject *arguments) {
    Py_buffer *room = &job->buffers[0];
    if (!is_new(job) || !PyArg_ParseTuple(arguments, SOURCE_FORMAT "LLLw*", SOURCE_FIELDS(job->source),
                                          &job->offset, &job->needed, &job->counted, room))
        return NULL;
    job->target = room->buf;
    job->length = room->len;
    job->read = read_extent;
    return Py_NewRef(Py_None);
}

static PyObject *job_read_rows(Job *job, PyObject *arguments) {
    if (!is_new(job) || !prepare_rows(job, arguments)) return NULL;
    job->read = read_rows;
    return Py_NewRef(Py_None);
}

static PyObject *job_submit(Job *job, PyObject *arguments) {
    if (job->state != NEW) return PyErr_Format(PyExc_RuntimeError, "A job runs only once");
    Queue *queue;
    int in_background;
    if (!PyArg_ParseTuple(arguments, "O!p", queue_type, &queue, &in_background)) return NULL;
    job->queue = (Queue *)Py_NewRef((PyObject *)queue);
    job->in_background = in_background;
    Py_INCREF((PyObject *)job);
    pthread_mutex_lock(&queue->lock);
    enqueue(job);
    unlock_and_release(queue);
    pthread_cond_signal(&queue->has_work);
    return Py_NewRef(Py_None);
}

static bool lock_queue_of(Job *job) {
    if (job->queue) pthread_mutex_lock(&job->queue->lock);
    else PyErr_SetString(PyExc_RuntimeError, "The job was never submitted");
    return job->queue != NULL;
}

static PyObject *unlock_with(Job *job, bool answer) {
    unlock_and_release(job->queue);
    return PyBool_FromLong(answer);
}

static PyObject *job_done(Job *job, PyObject *unused) {
    return lock_queue_of(job) ? unlock_with(job, job->state >= HUNG) : NULL;
}

static PyObject *job_is_hung(Job *job, PyObject *unused) {
    return lock_queue_of(job) ? unlock_with(job, job->state == HUNG) : NULL;
}

static PyObject *job_timed_out(Job *job, PyObject *unused) { return PyBool_FromLong(job->timed_out); }

static PyObject *job_set_reading(Job *job, PyObject *is_reading) {
    job->reading_since = is_reading == Py_True ? now() : 0;
    return Py_NewRef(Py_None);
}

static PyObject *job_give_up(Job *job, PyObject *unused) {
    if (!lock_queue_of(job)) return NULL;
    bool is_reading = job->state == RUNNING && job->reading_since;
    if (is_reading) {
        job->timed_out = true;
        end(job, HUNG);
    }
    return unlock_with(job, is_reading);
}

static PyObject *job_cancelled(Job *job, PyObject *unused) {
    return lock_queue_of(job) ? unlock_with(job, job->state == CANCELLED) : NULL;
}

static PyObject *job_withdraw(Job *job, PyObject *unused) {
    if (!lock_queue_of(job)) return NULL;
    if (job->state == QUEUED) end(job, CANCELLED);
    return unlock_with(job, job->state == CANCELLED);
}

static PyObject *job_finish(Job *job, PyObject *unused) {
    if (!lock_queue_of(job)) return NULL;
    if (job->state == RUNNING || job->state == HUNG) end(job, DONE);
    own_job = NULL;
    return unlock_with(job, true);
}

static PyObject *job_ask_for_callback(Job *job, PyObject *unused) {
    if (!lock_queue_of(job)) return NULL;
    job->has_callback = true;
    return unlock_with(job, job->state < HUNG);
}

void wait_for(Job *job, i64 deadline) {
    Queue *queue = job->queue;
    struct timespec time = {deadline / 1000000000, deadline % 1000000000};
    while (job->state < HUNG)
        if (pthread_cond_timedwait(&queue->has_ended, &queue->lock, &time) == ETIMEDOUT) return;
}

static PyObject *job_wait(Job *job, PyObject *arguments) {
    double seconds;
    if (!PyArg_ParseTuple(arguments, "d", &seconds) || !lock_queue_of(job)) return NULL;
    Queue *queue = job->queue;
    if (job->state >= HUNG) return unlock_with(job, true);
    if (job->state == QUEUED && job->in_background) { /* a prefetch that is waited for becomes urgent */
        take_out(&queue->background, job);
        job->in_background = false;
        push(&queue->urgent, job);
        pthread_cond_signal(&queue->has_work);
    }
    Py_BEGIN_ALLOW_THREADS
    wait_for(job, now() + (i64)(seconds * 1e9));
    pthread_mutex_unlock(&queue->lock);
    Py_END_ALLOW_THREADS
    return job_done(job, NULL);
}

static void job_free(Job *job) {
    release_buffers(job);
    Py_XDECREF((PyObject *)job->queue);
    free_object(job);
}

static PyMethodDef QUEUE_METHODS[] = {
    {"serve", (PyCFunction)queue_serve, METH_NOARGS, NULL},
    {"reading", (PyCFunction)queue_reading, METH_NOARGS, NULL},
    {"avoid", (PyCFunction)queue_avoid, METH_VARARGS, NULL},
    {"count", (PyCFunction)queue_count, METH_VARARGS, NULL},
    {"check_at", (PyCFunction)queue_check_at, METH_VARARGS, NULL},
    {"close", (PyCFunction)queue_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot QUEUE_SLOTS[] = {{Py_tp_new, queue_new}, {Py_tp_methods, QUEUE_METHODS}, {0, NULL}};
PyType_Spec QUEUE_SPEC = {"_store.Queue", sizeof(Queue), 0, Py_TPFLAGS_DEFAULT, QUEUE_SLOTS};

static PyMethodDef JOB_METHODS[] = {
    {"read_extent", (PyCFunction)job_read_extent, METH_VARARGS, NULL},
    {"read_rows", (PyCFunction)job_read_rows, METH_VARARGS, NULL},
    {"is_hung", (PyCFunction)job_is_hung, METH_NOARGS, NULL},
    {"timed_out", (PyCFunction)job_timed_out, METH_NOARGS, NULL},
    {"set_reading", (PyCFunction)job_set_reading, METH_O, NULL},
    {"give_up", (PyCFunction)job_give_up, METH_NOARGS, NULL},
    {"submit", (PyCFunction)job_submit, METH_VARARGS, NULL},
    {"wait", (PyCFunction)job_wait, METH_VARARGS, NULL},
    {"done", (PyCFunction)job_done, METH_NOARGS, NULL},
    {"cancelled", (PyCFunction)job_cancelled, METH_NOARGS, NULL},
    {"withdraw", (PyCFunction)job_withdraw, METH_NOARGS, NULL},
    {"finish", (PyCFunction)job_finish, METH_NOARGS, NULL},
    {"ask_for_callback", (PyCFunction)job_ask_for_callback, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot JOB_SLOTS[] = {
    {Py_tp_new, PyType_GenericNew}, {Py_tp_dealloc, job_free}, {Py_tp_methods, JOB_METHODS}, {0, NULL}};
PyType_Spec JOB_SPEC = {"_store.Job", sizeof(Job), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, JOB_SLOTS};
