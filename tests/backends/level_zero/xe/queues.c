/* Execution queues, and the choice of the batch that runs next. The choice is meant to expose a missing wait.
 *
 * - A queue's batches run in order. One that is held, or stalled on a semaphore, stops its queue alone.
 * - Nothing runs when it is submitted, so a host that does not wait sees the old bytes.
 * - A thread that waits runs batches itself, one at a time, until the driver finds the wait over. It takes
 *   the queue that was submitted to last, so a stream that does not wait for another overtakes it.
 * - A soft hold gives way when a thread waits and nothing else can run.
 * - What nobody waits for is run by the runner thread, once it is older than `settings.patience_ns`.
 */
#include "xe.h"

#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>

/* The host opens a semaphore by a plain write, of which nothing tells us. */
enum { SEMAPHORE_POLL_NS = 1000000, IDLE_WAIT_US = 100 };

typedef struct Batch {
    uint64_t address;
    uint64_t fence;
    uint64_t fence_value;
    uint64_t due;
    Work *work;
    bool begun;
    struct Batch *next;
} Batch;

typedef struct Queue {
    Streamer streamer;
    Batch *first, *last;
    struct Queue *next_busy;
} Queue;

static Table handles;
/* The queues that have batches, from the one that was submitted to last. */
static Queue *busy_queues;
static uint64_t advances = 1;

static pthread_cond_t runner_alarm = PTHREAD_COND_INITIALIZER;
static bool runner_started;
static bool runner_has_no_deadline;

static _Thread_local Work *appending;
static _Thread_local bool is_polling;

/* Appends */

static void release_work(Work *work) {
    if (work && !--work->references)
        free(work);
}

Work *xe_begin_append(Work *work) {
    Work *outer = appending;
    work->references = 1;
    appending = work;
    return outer;
}

void xe_end_append(Work *outer) {
    release_work(appending);
    appending = outer;
}

void xe_set_polling(bool polling) {
    is_polling = polling;
}

/* Running batches */

static void leave_busy_queues(Queue *queue) {
    Queue **link = &busy_queues;
    while (*link != queue)
        link = &(*link)->next_busy;
    *link = queue->next_busy;
}

static void drop_first_batch(Queue *queue) {
    Batch *batch = queue->first;
    queue->first = batch->next;
    release_work(batch->work);
    free(batch);
    if (!queue->first)
        leave_busy_queues(queue);
}

static bool is_stopped(const Queue *queue) {
    return queue->first->work && is_held(queue->first->work->list);
}

/* Returns whether the queue got any further. */
static bool advance(Queue *queue) {
    Batch *batch = queue->first;
    Streamer *streamer = &queue->streamer;
    if (!batch->begun) {
        batch->begun = true;
        streamer->work = batch->work;
        streamer->next_command = batch->address;
    }
    uint64_t before = streamer->next_command;
    if (!run_batch(streamer))
        return streamer->next_command != before;
    if (batch->fence)
        store_qword(streamer->space, batch->fence, batch->fence_value);
    drop_first_batch(queue);
    return true;
}

static bool advance_any_due_by(uint64_t time) {
    for (Queue *queue = busy_queues; queue; queue = queue->next_busy) {
        if (queue->first->due <= time && !is_stopped(queue) && advance(queue)) {
            advances++;
            return true;
        }
    }
    return false;
}

/* The runner thread */

static void sleep_until_due(uint64_t now) {
    uint64_t deadline = UINT64_MAX;
    for (Queue *queue = busy_queues; queue; queue = queue->next_busy) {
        uint64_t due = queue->first->due > now ? queue->first->due : now + SEMAPHORE_POLL_NS;
        if (!is_stopped(queue))
            deadline = MIN(deadline, due);
    }
    runner_has_no_deadline = deadline == UINT64_MAX;
    struct timespec until = {deadline / 1000000000, deadline % 1000000000};
    pthread_cond_clockwait(&runner_alarm, &device_lock, CLOCK_MONOTONIC, &until);
}

static void *run_overdue_batches(void *unused) {
    for (;;) {
        pthread_mutex_lock(&device_lock);
        uint64_t now = nanoseconds();
        if (!advance_any_due_by(now))
            sleep_until_due(now);
        pthread_mutex_unlock(&device_lock);
    }
    return unused;
}

static void start_runner(void) {
    /* A signal that is meant for the process must reach one of the program's own threads. */
    sigset_t signals;
    sigfillset(&signals);
    sigdelset(&signals, SIGSEGV);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setsigmask_np(&attributes, &signals);
    pthread_t runner;
    if (pthread_create(&runner, &attributes, run_overdue_batches, NULL))
        die("cannot start the runner thread");
    pthread_attr_destroy(&attributes);
    runner_started = true;
}

void wake_runner(void) {
    runner_has_no_deadline = false;
    pthread_cond_signal(&runner_alarm);
}

/* After a fork, the parent runs the batches. The child shares their buffers, and must not run them again. */
void forget_batches(void) {
    while (busy_queues)
        drop_first_batch(busy_queues);
    runner_alarm = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    runner_started = false;
}

/* Waits */

/* For a thread that has just found its fence unreached. Returns whether it should look again at once. */
static bool help_to_advance(void) {
    static _Thread_local uint64_t stuck_at;
    if (advance_any_due_by(UINT64_MAX))
        return true;
    /* Another thread may have reached the fence since that look, so only a second failure is proof. */
    if (stuck_at != advances) {
        stuck_at = advances;
        return true;
    }
    end_soft_holds();
    return false;
}

/* Intel's driver waits by reading a fence in a loop, and yields after each look. This takes the lock. */
EXPORT int sched_yield(void) {
    if (is_polling)
        return 0;
    if (!__atomic_load_n(&busy_queues, __ATOMIC_RELAXED))
        return syscall(SYS_sched_yield);
    pthread_mutex_lock(&device_lock);
    bool stuck = !help_to_advance();
    pthread_mutex_unlock(&device_lock);
    if (stuck)
        usleep(IDLE_WAIT_US);
    return 0;
}

static bool is_reached(const struct drm_xe_wait_user_fence *request) {
    uint64_t found = __atomic_load_n((uint64_t *)request->addr, __ATOMIC_ACQUIRE) & request->mask;
    uint64_t wanted = request->value & request->mask;
    const bool outcomes[] = {
        [DRM_XE_UFENCE_WAIT_OP_EQ] = (found == wanted), [DRM_XE_UFENCE_WAIT_OP_NEQ] = (found != wanted),
        [DRM_XE_UFENCE_WAIT_OP_GT] = (found > wanted),  [DRM_XE_UFENCE_WAIT_OP_GTE] = (found >= wanted),
        [DRM_XE_UFENCE_WAIT_OP_LT] = (found < wanted),  [DRM_XE_UFENCE_WAIT_OP_LTE] = (found <= wanted),
    };
    return outcomes[request->op];
}

int wait_for_fence(struct drm_xe_wait_user_fence *request) {
    if (request->op > DRM_XE_UFENCE_WAIT_OP_LTE)
        return EINVAL;
    uint64_t deadline = request->timeout < 0 ? UINT64_MAX : nanoseconds() + request->timeout;
    while (!is_reached(request)) {
        if (nanoseconds() >= deadline)
            return ETIME;
        if (!help_to_advance()) {
            pthread_mutex_unlock(&device_lock);
            usleep(IDLE_WAIT_US);
            pthread_mutex_lock(&device_lock);
        }
    }
    return 0;
}

/* Queues */

int create_queue(struct drm_xe_exec_queue_create *request) {
    Space *space = retain_space(request->vm_id);
    if (!space)
        return ENOENT;
    Queue *queue = checked(calloc(1, sizeof *queue));
    queue->streamer.space = space;
    request->exec_queue_id = table_add(&handles, queue);
    return 0;
}

int destroy_queue(struct drm_xe_exec_queue_destroy *request) {
    Queue *queue = table_remove(&handles, request->exec_queue_id);
    if (!queue)
        return ENOENT;
    while (queue->first)
        drop_first_batch(queue);
    release_space(queue->streamer.space);
    free(queue);
    return 0;
}

int submit_batch(struct drm_xe_exec *request) {
    Queue *queue = table_get(&handles, request->exec_queue_id);
    if (!queue || request->num_syncs > 1)
        return EINVAL;
    trace("queue %u: a batch of list %p", request->exec_queue_id, appending ? appending->list : NULL);
    const struct drm_xe_sync *fence = request->num_syncs ? (void *)request->syncs : NULL;
    Batch *batch = checked(malloc(sizeof *batch));
    *batch = (Batch){
        .address = request->address,
        .fence = fence ? fence->addr : 0,
        .fence_value = fence ? fence->timeline_value : 0,
        .due = nanoseconds() + settings.patience_ns,
        .work = appending,
    };
    if (appending)
        appending->references++;

    if (queue->first) {
        queue->last->next = batch;
        leave_busy_queues(queue);
    } else {
        queue->first = batch;
    }
    queue->last = batch;
    queue->next_busy = busy_queues;
    busy_queues = queue;

    if (!runner_started)
        start_runner();
    else if (runner_has_no_deadline)
        wake_runner();
    return 0;
}
