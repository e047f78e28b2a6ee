/* A strict stand-in for the AscendCL runtime, with two devices. It contains none of Huawei's code.

   Wherever releases differ it takes the harshest rule, and counts a breach as a violation. Builds:
     -DOLD=1   only the calls of CANN 7.0, and the 1023 events of an inference chip
     -DODD=1   the newer calls exist, but fail or report success over nonsense, and blocks are unaligned
     -DSTUB=1  the toolkit's link-time stub */

#define _GNU_SOURCE
#include <pthread.h>
#include <search.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <time.h>
#include <unistd.h>

#ifndef OLD
#define OLD 0
#endif
#ifndef ODD
#define ODD 0
#endif
#ifndef STUB
#define STUB 0
#endif

const char *aclrtGetSocName(void);

#include "state.h"
#include "blocks.h"
#include "streams.h"
#include "memory.h"
#include "copy_2d.h"
#if !OLD
#include "ipc.h"
#endif

int aclInit(const char *config) {
    ENTER(NOTHING);
    if (STUB) return STUB_MODE;
    owner = getpid();
    return initialized++ ? REPEAT_INITIALIZE : 0;
}

int aclFinalize(void) {
    ENTER(RUNTIME);
    initialized = 0;
    return 0;
}

/* Counted, because on some chips it allocates device memory, runs a task and waits. */
const char *aclGetRecentErrMsg(void) {
    LOCKED;
    counter(__func__)->calls++;
    strcpy(message_out, message);
    *message = 0;
    return *message_out ? message_out : NULL;
}

const char *aclrtGetSocName(void) {
    const char *chosen = getenv("FAKE_ASCEND_CHIP");
    return chosen ? chosen : ODD ? NULL : OLD ? "Ascend910A" : "Ascend910B1";
}

int aclrtGetVersion(int32_t *major, int32_t *minor, int32_t *patch) {
    ENTER(NOTHING);
    *major = 1, *minor = OLD ? 7 : 17, *patch = 0;
    return ODD ? NOT_SUPPORTED : 0;
}

int aclrtGetRunMode(int32_t *mode) {
    ENTER(NOTHING);
    if (!ODD) *mode = !getenv("FAKE_ASCEND_ON_BOARD");
    return 0;
}

int aclrtGetDeviceCount(uint32_t *count) {
    ENTER(RUNTIME);
    *count = DEVICES;
    return 0;
}

#if !OLD
int aclrtGetDeviceInfo(uint32_t device, int attribute, int64_t *value) {
    ENTER(RUNTIME);
    REQUIRE(device < DEVICES && attribute == 301, PARAM_INVALID, "an unknown device or attribute");
    *value = ODD ? -7 : CAPACITY;
    return 0;
}
#endif

static Context *create_context(int device, int is_default) {
    if (contexts_made == MAX_CONTEXTS) abort();
    Context *context = &contexts[contexts_made++];
    *context = (Context){1, device, is_default};
    add_stream(context, 0);
    return context;
}

static void destroy_context(Context *context) {
    int count = 0;
    for (Stream *stream = streams; stream; stream = stream->next)
        if (stream->context == context) remove_stream(stream), count++;
    if (count > 1 && !lost[context->device]) violation(0, "a context was destroyed before its streams");
    context->alive = 0;
}

int aclrtSetDevice(int32_t device) {
    ENTER(RUNTIME);
    if (device < 0 || device >= DEVICES) return INVALID_DEVICE;
    if (!references[device]++) default_context[device] = create_context(device, 1);
    current = default_context[device];
    return 0;
}

int aclrtResetDevice(int32_t device) {
    ENTER(RUNTIME);
    REQUIRE(device >= 0 && device < DEVICES && references[device], INVALID_DEVICE,
            "a reset without a reference");
    if (--references[device]) return 0;
    destroy_context(default_context[device]);
    peer_enabled[device] = 0;
    return 0;
}

int aclrtCreateContext(Context **out, int32_t device) {
    ENTER(RUNTIME);
    if (device < 0 || device >= DEVICES) return INVALID_DEVICE;
    *out = current = create_context(device, 0);
    return 0;
}

int aclrtDestroyContext(Context *context) {
    ENTER(RUNTIME);
    REQUIRE(is_context(context) && !context->is_default, PARAM_INVALID,
            "destroying a context that was not created");
    destroy_context(context);
    return 0;
}

int aclrtGetCurrentContext(Context **out) {
    ENTER(RUNTIME);
    if (!is_context(current)) return NO_CONTEXT;
    *out = current;
    return 0;
}

int aclrtSetCurrentContext(Context *context) {
    ENTER(RUNTIME);
    REQUIRE(context, INVALID_PARAM, "making no context current");
    if (!is_context(context)) return PARAM_INVALID;
    current = context;
    return 0;
}

int aclrtGetDevice(int32_t *out) {
    ENTER(CONTEXT);
    *out = current->device;
    return 0;
}

int aclrtDeviceCanAccessPeer(int32_t *out, int32_t device, int32_t peer) {
    ENTER(RUNTIME);
    REQUIRE(device + peer == 1 && device * peer == 0, INVALID_DEVICE, "not a pair of devices");
    if (!ODD) *out = 1;
    return 0;
}

/* The kernel driver counts these calls for each process and direction. */
int aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t flags) {
    ENTER(CONTEXT);
    REQUIRE(peer == !current->device && !flags, PARAM_INVALID, "not a peer of the current device");
    if (refuses_peer[current->device]) return refuses_peer[current->device] = 0, fail(DRIVER_ERROR, "too many peers");
    peer_enabled[current->device]++;
    return 0;
}

int aclrtDeviceDisablePeerAccess(int32_t peer) {
    ENTER(CONTEXT);
    REQUIRE(peer == !current->device && peer_enabled[current->device], DRIVER_ERROR, "access was not enabled");
    peer_enabled[current->device]--;
    return 0;
}

/* The tests' controls. */

long fake_calls(const char *name) {
    LOCKED;
    return counter(name)->calls;
}

void fake_fail_next(const char *name, int status) {
    LOCKED;
    counter(name)->fail_with = status;
}

/* Refuse every such call until the status is set to 0. */
void fake_fail_always(const char *name, int status) {
    LOCKED;
    counter(name)->always_fail_with = status;
}

/* The stream's next copy or fill fails as it runs. */
void fake_fail_queued(Stream *stream, int status) {
    LOCKED;
    stream->fail_next = status;
}

void fake_hold(Stream *handle, int held) {
    LOCKED;
    (handle ? handle : find_stream(NULL))->held = held;
}

/* Be a board that reports peer access, and flips a bit of each direct copy between its devices. */
void fake_corrupt_peers(int corrupt) { peers_corrupt = corrupt; }

/* The device refuses the next call that enables its peer access. */
void fake_refuse_peer(int device) { refuses_peer[device] = 1; }

int fake_peer_access(int device) { return peer_enabled[device]; }

void fake_lose_device(int device) {
    LOCKED;
    lost[device] = 1;
}

long fake_take_violations(void) {
    LOCKED;
    long count = violations;
    violations = 0;
    return count;
}

void fake_live(long out[5]) {
    LOCKED;
    long counts[] = {live_memory, live_streams, live_events, live_shares, references[0] + references[1]};
    memcpy(out, counts, sizeof counts);
}
