/* What every part of the fake shares: statuses, the lock, call counts, injected failures and contexts. */

enum {
    INVALID_PARAM = 100000, UNINITIALIZED = 100001, REPEAT_INITIALIZE = 100002, STUB_MODE = 100039,
    PARAM_INVALID = 107000, INVALID_DEVICE = 107001, NO_CONTEXT = 107002, STREAM_CONTEXT = 107003,
    NO_TIMESTAMP = 107006, REVERSED = 107007, INTERNAL_ERROR = 507000,
    UNALIGNED = 107008, INVALID_HANDLE = 107017, NOT_SUPPORTED = 207000, OUT_OF_MEMORY = 207001,
    NO_PERMISSION = 207006, NO_EVENTS = 207007, NO_STREAMS = 207008, LOST_HEARTBEAT = 507010,
    DMA_FAILED = 507013, STREAM_TIMEOUT = 507046, DRIVER_ERROR = 507899,
    ALREADY_REGISTERED = 507910, NOT_REGISTERED = 507911,
};
enum { DEVICES = 2, MAX_CONTEXTS = 1 << 16 };

typedef struct {
    int alive, device, is_default;
} Context;

typedef struct {
    const char *name;
    long calls;
    int fail_with, always_fail_with;
} Counter;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t owner;
static int initialized, lost[DEVICES], references[DEVICES], peer_enabled[DEVICES], peers_corrupt, refuses_peer[DEVICES];
static long violations, live_memory, live_streams, live_events, live_shares;
long fake_peer_copies;
static Counter counters[128];
/* Slots are never reused, so a stale handle stays recognisable. */
static Context contexts[MAX_CONTEXTS], *default_context[DEVICES];
static int contexts_made;
static __thread Context *current;
static __thread char message[256], message_out[256];

/* As in the runtime, a thread's messages pile up until it fetches them. */
static int fail(int status, const char *what) {
    size_t length = strlen(message);
    snprintf(message + length, sizeof message - length, "%s\n", what);
    return status;
}

/* A misuse. The real runtime may accept it and corrupt data later, so it also fails the test. */
static int violation(int status, const char *what) {
    violations++;
    fprintf(stderr, "fake_ascend violation: %s\n", what);
    return fail(status, what);
}

static Counter *counter(const char *name) {
    Counter *entry = counters;
    while (entry->name && strcmp(entry->name, name)) entry++;
    if (!entry->name) entry->name = strdup(name);
    return entry;
}

static int is_context(Context *context) {
    return context >= contexts && context < contexts + contexts_made && context->alive;
}

enum Needs { NOTHING, RUNTIME, CONTEXT };

static int enter(const char *name, enum Needs needs) {
    if (owner && owner != getpid()) {
        violation(0, "a call in a forked child");
        abort();
    }
    pthread_mutex_lock(&lock);
    Counter *entry = counter(name);
    entry->calls++;
    int injected = entry->fail_with ? entry->fail_with : entry->always_fail_with;
    entry->fail_with = 0;
    if (injected) return fail(injected, "injected\n  failure");
    if (needs >= RUNTIME && !initialized) return UNINITIALIZED;
    if (needs == CONTEXT && !is_context(current)) return violation(NO_CONTEXT, "the thread has no context");
    return needs == CONTEXT && lost[current->device] ? LOST_HEARTBEAT : 0;
}

static void leave(int *unused) { pthread_mutex_unlock(&lock); }

#define LOCKED int guard __attribute__((cleanup(leave))) = pthread_mutex_lock(&lock)
#define ENTER(needs) \
    int refusal __attribute__((cleanup(leave))) = enter(__func__, needs); \
    if (refusal) return refusal
#define REQUIRE(condition, status, what) \
    if (!(condition)) return violation(status, what)
#define TRY(call) \
    do { \
        int status_ = (call); \
        if (status_) return status_; \
    } while (0)
