/* A strict stand-in for libcuda.so.1, with two peer devices, built against NVIDIA's own header.
 *
 * What CUDA itself refuses returns CUDA's status. What it leaves undefined is a violation, which is printed and
 * counted. Tests steer the fake through the functions at the end of this file. capture.h has the rules of capture. */
#include "state.h"
#include "capture.h"
#include "memory.h"
#include "launch.h"
#include "work.h"
#include "streams.h"
#include "graphs.h"
#include "modules.h"

CUresult cuInit(unsigned flags) {
    LOCKED;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    REFUSE_IF(visible && !*visible, CUDA_ERROR_NO_DEVICE);
    if (!started_in) started_in = getpid();
    REFUSE_IF(started_in != getpid(), CUDA_ERROR_NOT_INITIALIZED);
    return admit(__func__, false);
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult status, const char **name) {
    *name = "CUDA_ERROR";
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult status, const char **text) {
    *text = "reported by the fake";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER;
    *count = DEVICES;
    return CUDA_SUCCESS;
}

#define ENTER_DEVICE ENTER; REFUSE_IF(device < 0 || device >= DEVICES, CUDA_ERROR_INVALID_DEVICE)

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    ENTER_DEVICE;
    snprintf(name, length, "Fake CUDA device");
    return CUDA_SUCCESS;
}

/* cuda.h gives this name to a later version of the function. */
#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    ENTER_DEVICE;
    memset(uuid, device + 1, sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER_DEVICE;
    *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_PITCH ? MAX_PITCH : attribute != missing_attribute;
    if (attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED) *value = integrated;
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *size, CUdevice device) {
    ENTER_DEVICE;
    *size = DEVICE_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    ENTER_DEVICE;
    *can = device != peer;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER_DEVICE;
    if (!primary[device].references) UNSAFE;
    *context = &primary[device];
    primary[device].references++;
    live++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER_DEVICE;
    REQUIRE(primary[device].references > 0);
    if (primary[device].references == 1) {
        TRY(check_context(&primary[device]));
        UNSAFE;
    }
    live--;
    if (!--primary[device].references) {
        primary[device] = (struct CUctx_st){device};
        for (int other = 0; other < DEVICES; other++) primary[other].peers[device] = false;
    }
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    ENTER_DEVICE;
    UNSAFE;
    current = *context = NEW(struct CUctx_st, device, 1);
    live++;
    return CUDA_SUCCESS;
}

CUresult cuCtxDestroy(CUcontext context) {
    ENTER;
    REQUIRE(context != &primary[context->device] && context->references);
    TRY(check_context(context));
    UNSAFE;
    context->references = 0;
    if (current == context) current = NULL;
    live--;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER;
    *context = current;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    ENTER;
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER_CONTEXT;
    *device = current->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER_CONTEXT;
    UNSAFE;
    REQUIRE(peer->references && peer->device != current->device && !flags);
    REFUSE_IF(current->peers[peer->device], CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    current->peers[peer->device] = true;
    return CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
    ENTER_CONTEXT;
    UNSAFE;
    REQUIRE(peer->references && peer->device != current->device);
    REFUSE_IF(!current->peers[peer->device], CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
    current->peers[peer->device] = false;
    return CUDA_SUCCESS;
}

/* Allocations, mappings, handles and context references that have not been released. */
long fake_live(void) { return live; }

long fake_violations(void) { return violations; }

long fake_calls_without_context(void) { return calls_without_context; }

/* Grows when a call would have waited for work that is none of its business. */
long fake_stalls(void) { return stalls; }

/* Calls of cuCtxSynchronize, refused ones included. */
long fake_device_waits(void) { return device_waits; }

/* Return once the destructor of every user object that has lost its last reference has run. */
void fake_await_destructors(void) {
    while (pending_destructors) usleep(200);
}

/* While held, queries make no progress. */
void fake_hold(int hold) { held = hold; }

/* Make one device attribute false, or none with 0. */
void fake_lack(int attribute) { missing_attribute = attribute; }

/* Be a WSL2 driver before R615, which advertises RDMA but gives no access to the pages that ask for it. */
void fake_break_rdma(int broken) { rdma_broken = broken; }

/* Be a board that reports peer access, and flips a bit of each direct copy between its devices. */
void fake_corrupt_peers(int corrupt) { peers_corrupt = corrupt; }

/* Direct copies between the devices that have run. One that spans mappings counts once for each. */
long fake_peer_copies(void) { return peer_copies; }

/* Whether a device's primary context has access to the other device. */
int fake_has_peer_access(CUdevice device) { return primary[device].peers[!device]; }

/* Say that the devices' memory is the host's. */
void fake_integrate(int on) { integrated = on; }

/* Let `after` calls of this symbol pass, and fail the next. */
void fake_fail(const char *call, CUresult status, int after) {
    LOCKED;
    snprintf(failing_call, sizeof failing_call, "%s", call);
    failing_status = status;
    failing_after = after;
}

/* Give a device's primary context a sticky error. */
void fake_lose(CUdevice device, CUresult status) { primary[device].lost = status; }
