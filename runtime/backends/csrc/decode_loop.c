/* A decode step's layers in one call, with the expert cache served in C. Each return to Python
   has to wait for the GIL, which takes 5 ms beside a busy thread. */
#include "runner.h"

#include <string.h>

#include "../../../expert_store/csrc/visits.h"

#define SLICE_SECONDS 0.1 /* after which Python looks at `cancel` */

/* `_pack_stage` of cpu.py. Two programs follow it. A stage without experts has a negative layer. */
typedef struct {
    i64 layer;
    View routes, slot_of, guesses, guess_weights;
    i64 shared_bytes, routed_bytes;
} Stage;

static bool is_shaped_as(const View *view, const View *other) {
    return view->space == other->space && view->rows == other->rows && view->cols == other->cols && view->stride == other->stride;
}

static const char *run_moe(Runner *runner, const Segments *batch, Stage *stage, const char *programs, Loop *loop,
                           const char **name) {
    VisitsInterface *visits = loop->visits;
    View *routes = &stage->routes, *slot_of = &stage->slot_of;
    *name = "A layer's routes";
    REQUIRE(routes->space == WORK && slot_of->space == WORK && is_ints(routes, routes->rows) && is_ints(slot_of, 1));
    const char *failed = resolve(&runner->machine, routes);
    if (failed || (failed = resolve(&runner->machine, slot_of))) return failed;

    Routes given = {routes->rows, routes->cols, routes->stride / sizeof(int32_t), ints_at(routes, 0)};
    View *guesses = &stage->guesses, *weights = &stage->guess_weights;
    if (guesses->rows) {
        REQUIRE(is_shaped_as(guesses, routes) && is_shaped_as(weights, routes));
        if ((failed = resolve(&runner->machine, guesses)) || (failed = resolve(&runner->machine, weights))) return failed;
        given.guesses = ints_at(guesses, 0);
        given.guess_weights = (const float *)ints_at(weights, 0);
    }
    loop->needs_python = !visits->begin(visits, stage->layer, &given);
    if (loop->needs_python) return NULL;
    failed = execute(runner, batch, programs, stage->shared_bytes, name);
    VisitStatus status = VISIT_DONE;
    while (!failed && (status = visits->next(visits, ints_at(slot_of, 0), slot_of->cols)) == EXPERTS_READY)
        failed = execute(runner, batch, programs + stage->shared_bytes, stage->routed_bytes, name);
    loop->needs_python = status == VISIT_STALLED;
    return failed;
}

const char *run_loop(Runner *runner, const Segments *batch, const char *stages, size_t size, Loop *loop, const char **name) {
    double deadline = seconds_on(CLOCK_MONOTONIC) + SLICE_SECONDS;
    for (i64 number = 0; size; number++) {
        Stage stage;
        REQUIRE(size >= sizeof stage);
        memcpy(&stage, stages, sizeof stage);
        const char *programs = stages + sizeof stage;
        size -= sizeof stage;
        REQUIRE((size_t)stage.shared_bytes <= size && (size_t)stage.routed_bytes <= size - stage.shared_bytes);
        stages = programs + stage.shared_bytes + stage.routed_bytes;
        size -= stage.shared_bytes + stage.routed_bytes;
        if (number < loop->stage) continue;

        const char *failed = stage.layer < 0 ? execute(runner, batch, programs, stage.shared_bytes, name)
                                             : run_moe(runner, batch, &stage, programs, loop, name);
        if (failed || loop->needs_python) return failed;
        loop->stage++;
        if (seconds_on(CLOCK_MONOTONIC) > deadline) break;
    }
    VisitsInterface *visits = loop->visits;
    visits->settle(visits);
    return NULL;
}
