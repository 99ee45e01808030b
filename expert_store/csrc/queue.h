/* The readers' queue and its jobs, for the files that make jobs. */
#pragma once
#include "store.h"

/* HUNG: its waiters have been told that it failed, but its thread is still in the read. */
typedef enum { NEW, QUEUED, RUNNING, HUNG, DONE, CANCELLED } State;
typedef struct Job Job;
typedef struct { Job *first, *last; } List;

typedef struct {
    PyObject_HEAD
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_ended;
    List urgent, background, running;
    List ended; /* jobs whose references wait for someone with the GIL */
    int running_count;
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
    bool is_borrowed; /* the queue has no reference to it, and never takes it to Python */
    bool timed_out;
    _Atomic i64 reading_since; /* on the monotonic clock; 0 between reads */

    bool (*read)(Job *); /* does the job without the GIL; NULL if only Python can */
    Source source;
    i64 counted; /* for `bytes_read` */
    Py_buffer buffers[3];
    /* For `read_extent` */
    char *target;
    i64 offset, length;
    i64 needed; /* the last page of a file may be partial */
    /* For `read_rows` */
    PyObject *row_cache;
};

bool read_extent(Job *job);
bool read_rows(Job *job); /* rows.c */
bool prepare_rows(Job *job, PyObject *arguments);

/* Tells the queue that this thread's read has made progress. */
void note_progress(void);

/* These need the queue's lock. */
void enqueue(Job *job);
void wait_for(Job *job, i64 deadline);
/* With the GIL too: makes a borrowed job an ordinary one. */
void keep_job(Job *job);
