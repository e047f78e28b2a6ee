/* The fake libcuda's state, and the checks that open each of its calls. One lock guards everything. */
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define DEVICES 2
#define DEVICE_BYTES (16ULL << 30)
#define PAGE_BYTES (2ULL << 20)
#define MAX_PITCH INT32_MAX
#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

/* Handles are never freed, only marked dead, so that a use after destruction can be reported. */
struct CUctx_st {
    int device, references;
    CUresult lost;
    CUstream default_stream;
    bool peers[DEVICES];
};
struct CUstream_st {
    CUcontext context;
    bool dead, blocking;
    int priority;
    uint64_t queued, done;
    struct Work *first, *last;
    struct Capture *capture;
    struct Node *node;
    CUstream next;
};
/* Its last record is a position in a stream, a node in a capture, or neither. */
struct CUevent_st {
    CUcontext context;
    bool dead;
    unsigned flags;
    CUstream stream;
    uint64_t position;
    double time;
    struct Capture *capture;
    struct Node *node;
};
struct CUmod_st {
    CUcontext context;
    char *text;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread CUcontext current;
static __thread bool in_destructor;
static const char *this_call;
static CUstream streams;
static struct CUctx_st primary[DEVICES] = {{.device = 0}, {.device = 1}};
static pid_t started_in;
static long live, violations, calls_without_context, stalls, device_waits, blocking_streams, peer_copies;
static bool held, rdma_broken, peers_corrupt, integrated;
static char failing_call[64];
static CUresult failing_status;
static int failing_after, missing_attribute;

static void stall(void);

static CUresult violation(const char *call, const char *rule) {
    fprintf(stderr, "fake cuda violation: %s: %s\n", call, rule);
    violations++;
    return CUDA_ERROR_INVALID_VALUE;
}

static CUresult admit(const char *call, bool needs_context) {
    this_call = call;
    if (!started_in) return CUDA_ERROR_NOT_INITIALIZED;
    if (in_destructor) return violation(call, "called in a user object's destructor");
    if (started_in != getpid()) return violation(call, "called in a forked child");
    if (needs_context && !(current && current->references)) {
        calls_without_context++;
        return current ? CUDA_ERROR_CONTEXT_IS_DESTROYED : CUDA_ERROR_INVALID_CONTEXT;
    }
    if (!strcmp(call, failing_call) && !failing_after--) {
        failing_call[0] = 0;
        return failing_status;
    }
    return needs_context ? current->lost : CUDA_SUCCESS;
}

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }

#define LOCKED __attribute__((cleanup(unlock))) int guard = pthread_mutex_lock(&lock)
#define TRY(call)                  \
    do {                           \
        CUresult status = (call);  \
        if (status) return status; \
    } while (0)
#define ENTER LOCKED; TRY(admit(__func__, false))
#define ENTER_CONTEXT LOCKED; TRY(admit(__func__, true))
#define REQUIRE(condition) TRY((condition) ? CUDA_SUCCESS : violation(__func__, "needs " #condition))
#define REFUSE_IF(condition, status) TRY((condition) ? (status) : CUDA_SUCCESS)
