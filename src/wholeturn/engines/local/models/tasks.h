/* Sharing work. A step is a few hundred phases. Each ends when its tasks are done, not when every thread
 * has arrived: at OpenMP's barriers, one thread that has lost its core makes a step forty times slower. */
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>

#define SPINS 50000 /* some tens of microseconds, after which a waiting thread offers its core */

typedef struct {
    _Alignas(64) atomic_long claimed; /* both count the tasks of all phases so far */
    _Alignas(64) atomic_long finished;
} Progress;

typedef struct {
    Progress *progress;
    long threads, phase_start, run_start, next, run_end;
} Worker;

/* This thread's next task among the phase's `count`, claimed `run` at a time; -1 once all are done. */
static long next_task(Worker *w, long count, long run) {
    if (w->next < w->run_end) return w->next++ - w->phase_start;
    if (w->run_end > w->run_start) w->progress->finished += w->run_end - w->run_start;
    long phase_end = w->phase_start + count, start = w->progress->claimed;
    while (start < phase_end) {
        long end = MIN(start + run, phase_end);
        if (atomic_compare_exchange_weak(&w->progress->claimed, &start, end)) {
            w->run_start = start, w->next = start + 1, w->run_end = end;
            return start - w->phase_start;
        }
    }
    for (long spins = 0; w->progress->finished < phase_end; spins++)
        if (spins > SPINS) sched_yield();
    w->run_start = w->run_end, w->phase_start = phase_end;
    return -1;
}

/* Long runs keep the prefetching unbroken; short ones let a faster thread take more. */
INLINE long usual_run(const Worker *w, long count) { return MIN((count - 1) / (2 * w->threads) + 1, 48); }

#define FOR_TASKS(w, task, count, run) \
    for (long task, count_ = count, run_ = run; (task = next_task(w, count_, run_)) >= 0;)
#define FOR_EVEN_TASKS(w, task, count) FOR_TASKS(w, task, count, usual_run(w, count))
