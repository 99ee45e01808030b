/* A direct-mapped cache of a table's rows, and the small reads that fill it. */
#include "queue.h"

#include <fcntl.h>
#include <string.h>

#define MAX_MISSES 256 /* reads that one thread keeps in flight */

typedef struct {
    PyObject_HEAD
    pthread_mutex_t lock; /* held for one row's copy, so a prompt never keeps a decode step waiting */
    Py_buffer rows;       /* [capacity, row_bytes] */
    Py_buffer tags;       /* [capacity]: the row id + 1, or 0 */
    i64 capacity;
    i64 offset; /* of the table in its file */
    i64 table_rows;
    i64 row_bytes;
    i64 page;
    i64 batch_bytes; /* of page cache, for one thread */
    _Atomic i64 hits, misses;
} Rows;

typedef struct {
    i64 id;
    char *target;
    i64 start, end; /* its whole pages in the file, less those of the miss before it */
} Miss;

typedef struct { i64 hits, bytes_read; } Tally;

static bool look_up(Rows *cache, i64 id, char *target) {
    i64 place = id % cache->capacity;
    pthread_mutex_lock(&cache->lock);
    bool found = ((i64 *)cache->tags.buf)[place] == id + 1;
    if (found) memcpy(target, (char *)cache->rows.buf + place * cache->row_bytes, cache->row_bytes);
    pthread_mutex_unlock(&cache->lock);
    return found;
}

static void keep(Rows *cache, i64 id, const char *row) {
    i64 place = id % cache->capacity;
    pthread_mutex_lock(&cache->lock);
    memcpy((char *)cache->rows.buf + place * cache->row_bytes, row, cache->row_bytes);
    ((i64 *)cache->tags.buf)[place] = id + 1;
    pthread_mutex_unlock(&cache->lock);
}

static void advise(int fd, const Miss *misses, int count, int advice) {
    for (const Miss *miss = misses; miss < misses + count; miss++)
        if (miss->start < miss->end) posix_fadvise(fd, miss->start, miss->end - miss->start, advice);
}

/* Through the page cache, which is the plain way to have hundreds of reads in flight at once. */
static bool fetch(Rows *cache, const Source *source, const Miss *misses, int count, Tally *tally) {
    i64 size = cache->row_bytes;
    bool good = true;
    advise(source->fd, misses, count, POSIX_FADV_WILLNEED);
    for (int i = 0; good && i < count; i++) {
        if (i && misses[i].id == misses[i - 1].id) {
            memmove(misses[i].target, misses[i - 1].target, size);
            continue;
        }
        good = pread(source->fd, misses[i].target, size, cache->offset + misses[i].id * size) == size;
        tally->bytes_read += size;
        note_progress();
    }
    advise(source->fd, misses, count, POSIX_FADV_DONTNEED);
    if (!good || !is_unchanged(source)) return false;
    for (int i = 0; i < count; i++) keep(cache, misses[i].id, misses[i].target);
    return true;
}

static bool gather(Rows *cache, const Source *source, const i64 *ids, const i64 *order, i64 total, char *out, Tally *tally) {
    Miss misses[MAX_MISSES];
    int count = 0;
    i64 held = 0;
    for (i64 i = 0; i < total; i++) {
        i64 id = ids[order[i]];
        char *target = out + order[i] * cache->row_bytes;
        if (look_up(cache, id, target)) {
            tally->hits++;
            continue;
        }
        i64 at = cache->offset + id * cache->row_bytes;
        i64 start = at - at % cache->page;
        i64 end = (at + cache->row_bytes + cache->page - 1) / cache->page * cache->page;
        if (count == MAX_MISSES || (count && held + end - start > cache->batch_bytes)) {
            if (!fetch(cache, source, misses, count, tally)) return false;
            count = 0;
            held = 0;
        }
        if (count && misses[count - 1].id <= id && start < misses[count - 1].end) start = misses[count - 1].end;
        misses[count++] = (Miss){id, target, start, end};
        held += end - start;
    }
    if (count && !fetch(cache, source, misses, count, tally)) return false;
    cache->hits += tally->hits;
    cache->misses += total - tally->hits;
    return true;
}

static bool in_range(const Rows *cache, const Py_buffer *ids, const Py_buffer *order, const Py_buffer *out) {
    i64 places = ids->len / sizeof(i64);
    if (out->len / cache->row_bytes < places) return false;
    for (i64 i = 0; i < (i64)(order->len / sizeof(i64)); i++) {
        i64 place = ((const i64 *)order->buf)[i];
        if (place < 0 || place >= places) return false;
        i64 id = ((const i64 *)ids->buf)[place];
        if (id < 0 || id >= cache->table_rows) return false;
    }
    return true;
}

static bool outside(void) {
    PyErr_SetString(PyExc_ValueError, "A row lies outside its table or its target");
    return false;
}

enum { IDS, ORDER, OUT };

static bool gather_buffers(Rows *cache, const Source *source, const Py_buffer *buffers, Tally *tally) {
    i64 total = buffers[ORDER].len / sizeof(i64);
    return gather(cache, source, buffers[IDS].buf, buffers[ORDER].buf, total, buffers[OUT].buf, tally);
}

bool prepare_rows(Job *job, PyObject *arguments) {
    PyObject *cache;
    Py_buffer *buffers = job->buffers;
    if (!PyArg_ParseTuple(arguments, SOURCE_FORMAT "O!y*y*w*", SOURCE_FIELDS(job->source), rows_type, &cache,
                          &buffers[IDS], &buffers[ORDER], &buffers[OUT]))
        return false;
    job->row_cache = Py_NewRef(cache);
    return in_range((Rows *)cache, &buffers[IDS], &buffers[ORDER], &buffers[OUT]) || outside();
}

bool read_rows(Job *job) {
    Tally tally = {0, 0};
    bool good = gather_buffers((Rows *)job->row_cache, &job->source, job->buffers, &tally);
    job->counted = tally.bytes_read;
    return good;
}

static PyObject *rows_gather(Rows *cache, PyObject *arguments) {
    Source source;
    Py_buffer buffers[3];
    if (!PyArg_ParseTuple(arguments, SOURCE_FORMAT "y*y*w*", SOURCE_FIELDS(source), &buffers[IDS], &buffers[ORDER],
                          &buffers[OUT]))
        return NULL;
    Tally tally = {0, 0};
    bool valid = in_range(cache, &buffers[IDS], &buffers[ORDER], &buffers[OUT]) || outside();
    bool good = false;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        good = gather_buffers(cache, &source, buffers, &tally);
        Py_END_ALLOW_THREADS
    }
    for (int i = 0; i < 3; i++) PyBuffer_Release(&buffers[i]);
    if (!valid) return NULL;
    return good ? PyLong_FromLongLong(tally.bytes_read) : Py_NewRef(Py_None);
}

static PyObject *rows_copy_if_cached(Rows *cache, PyObject *arguments) {
    Py_buffer ids, out;
    if (!PyArg_ParseTuple(arguments, "y*w*", &ids, &out)) return NULL;
    i64 count = ids.len / sizeof(i64);
    bool found = out.len / cache->row_bytes >= count;
    for (i64 i = 0; found && i < count; i++) {
        i64 id = ((const i64 *)ids.buf)[i];
        found = id >= 0 && look_up(cache, id, (char *)out.buf + i * cache->row_bytes);
    }
    if (found) cache->hits += count;
    PyBuffer_Release(&ids);
    PyBuffer_Release(&out);
    return PyBool_FromLong(found);
}

static PyObject *rows_counts(Rows *cache, PyObject *unused) {
    return Py_BuildValue("LL", (i64)cache->hits, (i64)cache->misses);
}

static void rows_free(Rows *cache) {
    PyBuffer_Release(&cache->rows);
    PyBuffer_Release(&cache->tags);
    free_object(cache);
}

static PyObject *rows_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    Rows *cache = (Rows *)PyType_GenericAlloc(type, 0);
    if (!cache) return NULL;
    pthread_mutex_init(&cache->lock, NULL);
    if (PyArg_ParseTuple(arguments, "LLLLLw*w*", &cache->offset, &cache->table_rows, &cache->row_bytes, &cache->page,
                         &cache->batch_bytes, &cache->rows, &cache->tags)) {
        cache->capacity = cache->tags.len / sizeof(i64);
        bool positive = cache->capacity > 0 && cache->row_bytes > 0 && cache->page > 0;
        if (positive && cache->rows.len / cache->row_bytes >= cache->capacity) return (PyObject *)cache;
        PyErr_SetString(PyExc_ValueError, "A row cache needs room for a row with each tag");
    }
    Py_DECREF(cache);
    return NULL;
}

static PyMethodDef ROWS_METHODS[] = {
    {"gather", (PyCFunction)rows_gather, METH_VARARGS, NULL},
    {"copy_if_cached", (PyCFunction)rows_copy_if_cached, METH_VARARGS, NULL},
    {"counts", (PyCFunction)rows_counts, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot ROWS_SLOTS[] = {
    {Py_tp_new, rows_new}, {Py_tp_dealloc, rows_free}, {Py_tp_methods, ROWS_METHODS}, {0, NULL}};
PyType_Spec ROWS_SPEC = {"_store.Rows", sizeof(Rows), 0, Py_TPFLAGS_DEFAULT, ROWS_SLOTS};
