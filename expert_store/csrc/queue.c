/* The readers' queue, with two priorities. Its threads are Python's, but they stay in `serve`, and
   return to Python only with a job that needs it. Nobody asks for the GIL while holding `lock`. */
#include "store.h"

#include <errno.h>

typedef enum { NEW, QUEUED, RUNNING, DONE, CANCELLED } State;
typedef struct Job Job;
typedef struct { Job *first, *last; } List;

typedef struct {
    PyObject_HEAD
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_ended;
    List urgent, background;
    List ended; /* jobs whose references wait for someone with the GIL */
    int running;
    int background_depth; /* background jobs start only while fewer than this many jobs run */
    bool closed;
    i64 bytes_read;
    i64 check_at; /* from this count on, Python wants to see each read */
} Queue;

struct Job {
    PyObject_HEAD
    Queue *queue;
    Job *next;
    State state;
    bool in_background;
    bool has_callback;
    Py_buffer room; /* `obj` is NULL unless the job is a direct read */
    Source source;
    i64 offset;
    i64 needed;  /* the last page of a file may be partial */
    i64 counted; /* for `bytes_read` */
};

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

static List *list_of(Job *job) { return job->in_background ? &job->queue->background : &job->queue->urgent; }

static void end(Job *job, State state) {
    Queue *queue = job->queue;
    if (job->state == QUEUED) take_out(list_of(job), job);
    else queue->running--;
    job->state = state;
    push(&queue->ended, job);
    pthread_cond_broadcast(&queue->has_ended);
}

/* Unlocks, and with the GIL lets go of the jobs that have ended. */
static void unlock_and_release(Queue *queue) {
    Job *job = queue->ended.first;
    queue->ended = (List){NULL, NULL};
    pthread_mutex_unlock(&queue->lock);
    while (job) {
        Job *next = job->next;
        PyBuffer_Release(&job->room);
        Py_DECREF(job);
        job = next;
    }
}

/* Waits for a job. NULL once the queue has closed. */
static Job *start_next(Queue *queue) {
    while (!queue->closed) {
        Job *job = queue->urgent.first;
        if (!job && queue->running < queue->background_depth) job = queue->background.first;
        if (job) {
            take_out(list_of(job), job);
            job->state = RUNNING;
            queue->running++;
            return job;
        }
        pthread_cond_wait(&queue->has_work, &queue->lock);
    }
    return NULL;
}

static bool read_directly(const Job *job) {
    ssize_t count = pread(job->source.fd, job->room.buf, job->room.len, job->offset);
    return count >= job->needed && is_unchanged(&job->source);
}

static PyObject *queue_serve(Queue *queue, PyObject *unused) {
    Job *job;
    bool was_read = false;
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&queue->lock);
    while ((job = start_next(queue))) {
        was_read = false;
        if (!job->room.obj || queue->bytes_read >= queue->check_at) break;
        pthread_mutex_unlock(&queue->lock);
        was_read = read_directly(job);
        pthread_mutex_lock(&queue->lock);
        if (was_read) queue->bytes_read += job->counted;
        if (!was_read || job->has_callback) break;
        end(job, DONE);
    }
    pthread_mutex_unlock(&queue->lock);
    Py_END_ALLOW_THREADS
    return job ? Py_BuildValue("OO", job, was_read ? Py_True : Py_False) : Py_NewRef(Py_None);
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

static PyObject *job_submit(Job *job, PyObject *arguments) {
    if (job->state != NEW) return PyErr_Format(PyExc_RuntimeError, "A job runs only once");
    Queue *queue;
    int in_background;
    if (!PyArg_ParseTuple(arguments, "O!p|" SOURCE_FORMAT "LLLw*", queue_type, &queue, &in_background,
                          SOURCE_FIELDS(job->source), &job->offset, &job->needed, &job->counted, &job->room))
        return NULL;
    job->queue = (Queue *)Py_NewRef((PyObject *)queue);
    job->in_background = in_background;
    job->state = QUEUED;
    Py_INCREF((PyObject *)job);
    pthread_mutex_lock(&queue->lock);
    push(list_of(job), job);
    if (queue->closed) end(job, CANCELLED);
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
    return lock_queue_of(job) ? unlock_with(job, job->state >= DONE) : NULL;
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
    if (job->state == RUNNING) end(job, DONE);
    return unlock_with(job, true);
}

static PyObject *job_ask_for_callback(Job *job, PyObject *unused) {
    if (!lock_queue_of(job)) return NULL;
    job->has_callback = true;
    return unlock_with(job, job->state < DONE);
}

static void wait_for(Job *job, double seconds) {
    Queue *queue = job->queue;
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    i64 total = nanoseconds(deadline) + (i64)(seconds * 1e9);
    deadline.tv_sec = total / 1000000000;
    deadline.tv_nsec = total % 1000000000;
    while (job->state < DONE)
        if (pthread_cond_timedwait(&queue->has_ended, &queue->lock, &deadline) == ETIMEDOUT) return;
}

static PyObject *job_wait(Job *job, PyObject *arguments) {
    double seconds;
    if (!PyArg_ParseTuple(arguments, "d", &seconds) || !lock_queue_of(job)) return NULL;
    Queue *queue = job->queue;
    if (job->state >= DONE) return unlock_with(job, true);
    if (job->state == QUEUED && job->in_background) { /* it is read-ahead no longer */
        take_out(&queue->background, job);
        job->in_background = false;
        push(&queue->urgent, job);
        pthread_cond_signal(&queue->has_work);
    }
    Py_BEGIN_ALLOW_THREADS
    wait_for(job, seconds);
    pthread_mutex_unlock(&queue->lock);
    Py_END_ALLOW_THREADS
    return job_done(job, NULL);
}

static void job_free(Job *job) {
    PyBuffer_Release(&job->room);
    Py_XDECREF((PyObject *)job->queue);
    free_object(job);
}

static PyMethodDef QUEUE_METHODS[] = {
    {"serve", (PyCFunction)queue_serve, METH_NOARGS, NULL},
    {"count", (PyCFunction)queue_count, METH_VARARGS, NULL},
    {"check_at", (PyCFunction)queue_check_at, METH_VARARGS, NULL},
    {"close", (PyCFunction)queue_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot QUEUE_SLOTS[] = {{Py_tp_new, queue_new}, {Py_tp_methods, QUEUE_METHODS}, {0, NULL}};
PyType_Spec QUEUE_SPEC = {"_store.Queue", sizeof(Queue), 0, Py_TPFLAGS_DEFAULT, QUEUE_SLOTS};

static PyMethodDef JOB_METHODS[] = {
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
