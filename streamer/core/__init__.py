"""The engine thread: it turns requests into batches, and keeps their contexts.

engine_thread     the thread and its inbox
engine_core       all that the thread owns, and one turn of its loop
job, request      what callers submit, and the `Status` that it goes through
job_queue         admits jobs to contexts, preempts them and ends them
scheduler         picks the rows of the next batch
stepper           runs a batch, samples and commits
context_pool      the contexts, which are also the prefix cache in memory
sequence          the tokens of one context
generation        a tokenized chat, ready to submit
output_processor  generated tokens to events
"""
