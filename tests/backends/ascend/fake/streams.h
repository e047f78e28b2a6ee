/* Streams and events. Queued work runs only when a wait or a query asks for it, and never while held. */

enum { DEPTH = 2048, MAX_STREAMS = 1984, MAX_EVENTS = OLD ? 1023 : 65536, UNWAITABLE = 0x4 | 0x10 | 0x20 };

/* A point in a stream's work: reached once that many tasks have run. */
typedef struct {
    struct Stream *stream;
    long count;
} Mark;

typedef struct Task {
    enum { COPY, FILL, WAIT, RECORD } action;
    char *dst, *src;
    size_t size;
    int value;
    Mark mark;
    uint64_t *time;
    /* A copy has this many more runs after its first. */
    size_t more, dst_pitch, src_pitch;
    struct Task *next;
} Task;

/* Never freed, so that a mark outlives its stream. */
typedef struct Stream {
    Context *context;
    uint32_t flags, priority;
    int held, failure, fail_next, unreported;
    long queued, finished;
    Task *first, *last;
    struct Stream *next;
} Stream;

typedef struct {
    int is_ex, waitable, timed, fetched;
    /* Never freed, because the record may run after the event has been destroyed. */
    uint64_t *time;
    Mark mark;
    Context *context;
} Event;

static Stream *streams;
static void *events;
long fake_timeouts;

static int compare_pointers(const void *a, const void *b) { return (a > b) - (a < b); }

static Stream *add_stream(Context *context, uint32_t flags) {
    Stream *stream = calloc(1, sizeof *stream);
    *stream = (Stream){.context = context, .flags = flags, .next = streams};
    return streams = stream;
}

/* The null stream is the current context's oldest. */
static Stream *find_stream(void *handle) {
    Stream *found = NULL;
    for (Stream *stream = streams; stream; stream = stream->next)
        if (handle ? stream == handle : stream->context == current) found = stream;
    return found;
}

/* Drivers try a stream out to learn whose it is, so these two refusals are not violations. */
#define OWN_STREAM(handle) \
    Stream *stream = find_stream(handle); \
    if (!stream) return INVALID_HANDLE; \
    if (stream->context != current) return STREAM_CONTEXT
#define LIVE_EVENT(event) REQUIRE(tfind(event, &events, compare_pointers), INVALID_HANDLE, "not an event")

static Mark tail_of(Stream *stream) { return (Mark){stream, stream->queued}; }

static int await(Mark mark, int milliseconds);

/* Blocks while the stream is full. */
static void submit(Stream *stream, Task value) {
    while (stream->queued - stream->finished >= DEPTH) await((Mark){stream, stream->finished + 1}, -1);
    Task *task = malloc(sizeof *task);
    *task = value;
    *(stream->first ? &stream->last->next : &stream->first) = task;
    stream->last = task;
    stream->queued++;
    stream->unreported = task->action != RECORD;
}

static void copy_runs(const Task *task) {
    char *dst = bytes_at(task->dst), *src = bytes_at(task->src);
    for (size_t row = 0; row <= task->more; row++)
        memcpy(dst + row * task->dst_pitch, src + row * task->src_pitch, task->size);
    if (!is_between_devices(task->dst, task->src)) return;
    fake_peer_copies++;
    dst[task->size / 2] ^= peers_corrupt;
}

static uint64_t stopped_clock;

void fake_stop_clock(uint64_t nanoseconds) { stopped_clock = nanoseconds; }

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return stopped_clock ?: time.tv_sec * 1000000000ul + time.tv_nsec;
}

static void execute(Stream *stream, Task *task) {
    if (task->time) *task->time = now();
    if (task->action != COPY && task->action != FILL) return;
    if (stream->fail_next) {
        stream->failure = stream->fail_next;
        stream->fail_next = 0;
    } else if (!containing(task->dst, task->more * task->dst_pitch + task->size) ||
               (task->src && !containing(task->src, task->more * task->src_pitch + task->size))) {
        stream->failure = violation(DMA_FAILED, "queued work ran on freed memory");
    } else if (task->action == COPY) {
        copy_runs(task);
    } else {
        memset(bytes_at(task->dst), task->value, task->size);
    }
}

/* Run what the mark needs and no more. */
static int reach(Mark mark) {
    Stream *stream = mark.stream;
    while (stream && stream->finished < mark.count) {
        Task *task = stream->first;
        if (stream->held || (task->action == WAIT && !reach(task->mark))) return 0;
        execute(stream, task);
        stream->first = task->next;
        stream->finished++;
        free(task);
    }
    return 1;
}

static int await(Mark mark, int milliseconds) {
    for (int waited = 0; !reach(mark); waited++) {
        if (milliseconds > 0 && waited >= milliseconds) return 0;
        pthread_mutex_unlock(&lock);
        usleep(1000);
        pthread_mutex_lock(&lock);
    }
    return 1;
}

static int synchronize(Stream *stream, int milliseconds) {
    stream->unreported = 0;
    if (!await(tail_of(stream), milliseconds)) {
        fake_timeouts++;
        return fail(STREAM_TIMEOUT, "a wait timed out");
    }
    int failure = stream->failure;
    stream->failure = 0;
    return failure;
}

static int has_pending_work(const Block *block) {
    for (Stream *stream = streams; stream; stream = stream->next)
        for (Task *task = stream->first; task; task = task->next)
            if ((size_t)(task->dst - block->address) < block->size ||
                (size_t)(task->src - block->address) < block->size)
                return 1;
    return 0;
}

static void remove_stream(Stream *stream) {
    await(tail_of(stream), -1);
    Stream **link = &streams;
    while (*link != stream) link = &(*link)->next;
    *link = stream->next;
}

static int create_stream(void **out, uint32_t flags) {
    if (live_streams == MAX_STREAMS) return NO_STREAMS;
    live_streams++;
    *out = add_stream(current, flags);
    return 0;
}

int aclrtCreateStream(void **out) {
    ENTER(CONTEXT);
    return create_stream(out, 0);
}

int aclrtCreateStreamWithConfig(void **out, uint32_t priority, uint32_t flags) {
    ENTER(CONTEXT);
    if (ODD && priority) return INVALID_PARAM;
    REQUIRE(priority <= 7, PARAM_INVALID, "a priority out of range");
    TRY(create_stream(out, flags));
    ((Stream *)*out)->priority = priority;
    return 0;
}

int fake_priority(Stream *stream) { return stream->priority; }

int aclrtDestroyStream(void *handle) {
    ENTER(CONTEXT);
    Stream *stream = find_stream(handle);
    REQUIRE(handle && stream, INVALID_HANDLE, "destroying what is not a stream");
    REQUIRE(stream->context == current, STREAM_CONTEXT, "destroying a stream in another context");
    for (Task *task = stream->first; task; task = task->next)
        REQUIRE(!task->dst, PARAM_INVALID, "destroying a stream without waiting for its work");
    remove_stream(stream);
    live_streams--;
    return 0;
}

int aclrtSynchronizeStreamWithTimeout(void *handle, int32_t milliseconds) {
    ENTER(CONTEXT);
    Stream *stream = find_stream(handle);
    REQUIRE(stream, INVALID_HANDLE, "waiting for what is not a stream");
    REQUIRE(milliseconds > 0 || milliseconds == -1, PARAM_INVALID, "a timeout that is not positive");
    return stream->flags & UNWAITABLE ? 0 : synchronize(stream, milliseconds);
}

int aclrtSynchronizeStream(void *handle) { return aclrtSynchronizeStreamWithTimeout(handle, -1); }

int aclrtSynchronizeDevice(void) {
    ENTER(CONTEXT);
    for (Stream *stream = streams; stream; stream = stream->next)
        if (stream->context == current) TRY(synchronize(stream, -1));
    return 0;
}

int aclrtStreamQuery(void *handle, int *state) {
    ENTER(CONTEXT);
    Stream *stream = find_stream(handle);
    REQUIRE(stream, INVALID_HANDLE, "querying what is not a stream");
    /* The first chips report finished work only along with an event. */
    *state = reach(tail_of(stream)) && !((OLD || ODD) && stream->unreported) ? 0 : 1;
    return 0;
}

static int create_event(Event **out, Event value) {
    if (live_events == MAX_EVENTS) return NO_EVENTS;
    *out = malloc(sizeof **out);
    **out = value;
    (*out)->context = current;
    tsearch(*out, &events, compare_pointers);
    live_events++;
    return 0;
}

int aclrtCreateEvent(Event **out) {
    ENTER(CONTEXT);
    return create_event(out, (Event){.waitable = 1, .timed = 1});
}

int aclrtCreateEventWithFlag(Event **out, uint32_t flags) {
    ENTER(CONTEXT);
    return create_event(out, (Event){.waitable = flags & 1, .timed = flags & 8});
}

int aclrtRecordEvent(Event *event, void *handle) {
    ENTER(CONTEXT);
    LIVE_EVENT(event);
    OWN_STREAM(handle);
    REQUIRE(event->is_ex || !event->mark.stream, PARAM_INVALID, "recording a plain event again");
    event->time = event->timed ? malloc(sizeof *event->time) : NULL;
    event->fetched = 0;
    submit(stream, (Task){RECORD, .time = event->time});
    event->mark = tail_of(stream);
    return 0;
}

int aclrtStreamWaitEvent(void *handle, Event *event) {
    ENTER(CONTEXT);
    LIVE_EVENT(event);
    OWN_STREAM(handle);
    if (!event->waitable) return NOT_SUPPORTED;
    REQUIRE(event->context == current, PARAM_INVALID, "a stream waits for another context's event");
    submit(stream, (Task){WAIT, .mark = event->mark});
    return 0;
}

int aclrtQueryEventStatus(Event *event, int *state) {
    ENTER(CONTEXT);
    LIVE_EVENT(event);
    *state = event->mark.stream ? reach(event->mark) : event->is_ex;
    return 0;
}

int aclrtSynchronizeEvent(Event *event) {
    ENTER(CONTEXT);
    LIVE_EVENT(event);
    REQUIRE(reach(event->mark), PARAM_INVALID, "a wait that Ctrl-C cannot end");
    event->fetched = 1;
    return 0;
}

/* The first chips fetch a time only in a native wait. */
static uint64_t time_of(Event *event) {
    return event->time && (event->fetched || !OLD) && reach(event->mark) ? *event->time : UINT64_MAX;
}

/* The recent runtime computes as the Ascend 950's does, the odd one as other chips', and the old one refuses. */
int aclrtEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    ENTER(CONTEXT);
    LIVE_EVENT(start);
    LIVE_EVENT(end);
    if (!start->mark.stream || !end->mark.stream) return INTERNAL_ERROR;
    uint64_t first = time_of(start), last = time_of(end);
    if ((OLD || ODD) && (first == UINT64_MAX || last == UINT64_MAX)) return NO_TIMESTAMP;
    if (OLD && last < first) return REVERSED;
    *milliseconds = ODD ? (int64_t)(last - first) / 1e6 : (last - first) / 1e6;
    return 0;
}

int aclrtDestroyEvent(Event *event) {
    ENTER(CONTEXT);
    LIVE_EVENT(event);
    tdelete(event, &events, compare_pointers);
    free(event);
    live_events--;
    return 0;
}

#if !OLD
int aclrtCreateEventExWithFlag(Event **out, uint32_t flags) {
    ENTER(CONTEXT);
    if (ODD) return NOT_SUPPORTED;
    REQUIRE(flags && !(flags & ~0xBu), PARAM_INVALID, "unknown event flags");
    return create_event(out, (Event){.is_ex = 1, .waitable = flags & 1, .timed = flags & 8});
}

int aclrtEventGetTimestamp(Event *event, uint64_t *microseconds) {
    ENTER(CONTEXT);
    LIVE_EVENT(event);
    if (ODD) return NOT_SUPPORTED;
    if (!event->mark.stream) return INTERNAL_ERROR;
    *microseconds = time_of(event) / 1000;
    return time_of(event) == UINT64_MAX ? NO_TIMESTAMP : 0;
}

int aclrtStreamGetFlags(void *handle, uint32_t *flags) {
    ENTER(CONTEXT);
    Stream *stream = find_stream(handle);
    if (!stream) return INVALID_HANDLE;
    *flags = stream->flags;
    return 0;
}
#endif
