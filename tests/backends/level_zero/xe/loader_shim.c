/* Stands before Level Zero's loader, and tells the stand-in what a batch alone does not show.
 *
 * This library takes the loader's name and depends on the real one, where every other symbol is then found.
 * Each append goes on to the driver unchanged, and the driver chooses the engine. Only where it has emitted a
 * kernel, and the queue has reached that kernel, does a function here move the bytes.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <level_zero/ze_api.h>
#include <pthread.h>
#include <stdlib.h>

#include "host_kernels.h"
#include "work.h"

#define REAL(function)                                                                  \
    ({                                                                                  \
        static typeof(function) *real;                                                  \
        real ?: (real = dlsym(dlopen(REAL_LOADER, RTLD_NOW | RTLD_NOLOAD), #function)); \
    })

/* Makes the driver's call, with its batches counted as `work`, a struct from malloc that starts with one. */
#define APPEND(work, call)                             \
    ({                                                 \
        Work *outer = xe_begin_append((Work *)(work)); \
        ze_result_t result = (call);                   \
        xe_end_append(outer);                          \
        result;                                        \
    })

#define EVENT_PARAMETERS ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits
#define EVENTS signal, wait_count, waits

typedef ze_command_list_handle_t List;

static void *new_work(size_t size, List list, void (*stand_in)(Work *, const Space *)) {
    Work *work = calloc(1, size);
    if (!work)
        abort();
    work->list = list;
    work->stand_in = stand_in;
    return work;
}

/* Xe2 has no copy queue of low priority, so the driver ignores the hint for such a list. With a queue for
 * each list, which is not its default, it would abort instead. */
ze_result_t zeCommandListCreateImmediate(ze_context_handle_t context, ze_device_handle_t device,
                                         const ze_command_queue_desc_t *desc, List *list) {
    ze_command_queue_desc_t granted = *desc;
    if (desc->priority == ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW)
        granted.flags &= ~ZE_COMMAND_QUEUE_FLAG_COPY_OFFLOAD_HINT;
    return REAL(zeCommandListCreateImmediate)(context, device, &granted, list);
}

/* Appends that move no bytes */

static Work *plain_work(List list) {
    return new_work(sizeof(Work), list, NULL);
}

ze_result_t zeCommandListAppendBarrier(List list, EVENT_PARAMETERS) {
    return APPEND(plain_work(list), REAL(zeCommandListAppendBarrier)(list, EVENTS));
}

ze_result_t zeCommandListAppendSignalEvent(List list, ze_event_handle_t event) {
    return APPEND(plain_work(list), REAL(zeCommandListAppendSignalEvent)(list, event));
}

ze_result_t zeCommandListAppendWaitOnEvents(List list, uint32_t count, ze_event_handle_t *events) {
    return APPEND(plain_work(list), REAL(zeCommandListAppendWaitOnEvents)(list, count, events));
}

ze_result_t zeCommandListAppendWriteGlobalTimestamp(List list, uint64_t *to, EVENT_PARAMETERS) {
    return APPEND(plain_work(list), REAL(zeCommandListAppendWriteGlobalTimestamp)(list, to, EVENTS));
}

/* Polls, which are no waits */

ze_result_t zeCommandListHostSynchronize(List list, uint64_t timeout) {
    xe_set_polling(timeout == 0);
    ze_result_t result = REAL(zeCommandListHostSynchronize)(list, timeout);
    xe_set_polling(false);
    return result;
}

ze_result_t zeEventQueryStatus(ze_event_handle_t event) {
    xe_set_polling(true);
    ze_result_t result = REAL(zeEventQueryStatus)(event);
    xe_set_polling(false);
    return result;
}

ze_result_t zeEventHostSynchronize(ze_event_handle_t event, uint64_t timeout) {
    xe_set_polling(timeout == 0);
    ze_result_t result = REAL(zeEventHostSynchronize)(event, timeout);
    xe_set_polling(false);
    return result;
}

/* Copies */

typedef struct {
    char *start;
    size_t pitch, slice_pitch;
} Rows;

typedef struct {
    Work work;
    Rows to, from;
    size_t width, height, depth;
} Copy;

static char *row_of(Rows rows, size_t slice, size_t row) {
    return rows.start + slice * rows.slice_pitch + row * rows.pitch;
}

static void run_copy(Work *work, const Space *space) {
    Copy *copy = (Copy *)work;
    for (size_t slice = 0; slice < copy->depth; slice++)
        for (size_t row = 0; row < copy->height; row++)
            xe_copy(space, row_of(copy->to, slice, row), row_of(copy->from, slice, row), copy->width);
}

static Copy *new_copy(List list, Rows to, Rows from, size_t width, size_t height, size_t depth) {
    Copy *copy = new_work(sizeof *copy, list, run_copy);
    copy->to = to;
    copy->from = from;
    copy->width = width;
    copy->height = height;
    copy->depth = depth;
    return copy;
}

ze_result_t zeCommandListAppendMemoryCopy(List list, void *to, const void *from, size_t size,
                                          EVENT_PARAMETERS) {
    Copy *copy = new_copy(list, (Rows){.start = to}, (Rows){.start = (char *)from}, size, 1, 1);
    return APPEND(copy, REAL(zeCommandListAppendMemoryCopy)(list, to, from, size, EVENTS));
}

static Rows rows_of(const void *base, const ze_copy_region_t *region, size_t pitch, size_t slice_pitch) {
    Rows rows = {(char *)base, pitch, slice_pitch};
    rows.start = row_of(rows, region->originZ, region->originY) + region->originX;
    return rows;
}

ze_result_t zeCommandListAppendMemoryCopyRegion(List list, void *to, const ze_copy_region_t *to_region,
                                                uint32_t to_pitch, uint32_t to_slice_pitch, const void *from,
                                                const ze_copy_region_t *from_region, uint32_t from_pitch,
                                                uint32_t from_slice_pitch, EVENT_PARAMETERS) {
    Rows target = rows_of(to, to_region, to_pitch, to_slice_pitch);
    Rows source = rows_of(from, from_region, from_pitch, from_slice_pitch);
    size_t depth = from_region->depth ?: 1;
    Copy *copy = new_copy(list, target, source, from_region->width, from_region->height, depth);
    return APPEND(copy, REAL(zeCommandListAppendMemoryCopyRegion)(list, to, to_region, to_pitch,
                                                                  to_slice_pitch, from, from_region,
                                                                  from_pitch, from_slice_pitch, EVENTS));
}

/* Fills */

typedef struct {
    Work work;
    void *to;
    size_t size, width;
    char pattern[];
} Fill;

static void run_fill(Work *work, const Space *space) {
    Fill *fill = (Fill *)work;
    xe_fill(space, fill->to, fill->pattern, fill->width, fill->size);
}

ze_result_t zeCommandListAppendMemoryFill(List list, void *to, const void *pattern, size_t width, size_t size,
                                          EVENT_PARAMETERS) {
    Fill *fill = new_work(sizeof *fill + width, list, run_fill);
    fill->to = to;
    fill->size = size;
    fill->width = width;
    memcpy(fill->pattern, pattern, width);
    return APPEND(fill, REAL(zeCommandListAppendMemoryFill)(list, to, pattern, width, size, EVENTS));
}

/* Our own kernels */

typedef struct Kernel {
    ze_kernel_handle_t handle;
    Call call;
    struct Kernel *next;
} Kernel;

static Kernel *kernels;
static pthread_mutex_t kernels_lock = PTHREAD_MUTEX_INITIALIZER;

static Kernel **link_to(ze_kernel_handle_t handle) {
    Kernel **link = &kernels;
    while (*link && (*link)->handle != handle)
        link = &(*link)->next;
    return link;
}

/* Null for another library's kernel. The API forbids two threads to use one kernel at once. */
static Call *call_of(ze_kernel_handle_t handle) {
    pthread_mutex_lock(&kernels_lock);
    Kernel *ours = *link_to(handle);
    pthread_mutex_unlock(&kernels_lock);
    return ours ? &ours->call : NULL;
}

/* On Xe2 the driver builds its own kernels too, so its compiler cannot really be taken away. */
ze_result_t zeModuleCreate(ze_context_handle_t context, ze_device_handle_t device,
                           const ze_module_desc_t *desc, ze_module_handle_t *module,
                           ze_module_build_log_handle_t *log) {
    if (atoi(getenv("XE_NO_COMPILER") ?: "0"))
        return ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE;
    return REAL(zeModuleCreate)(context, device, desc, module, log);
}

ze_result_t zeKernelCreate(ze_module_handle_t module, const ze_kernel_desc_t *desc,
                           ze_kernel_handle_t *handle) {
    ze_result_t result = REAL(zeKernelCreate)(module, desc, handle);
    const HostKernel *code = result ? NULL : find_host_kernel(desc->pKernelName);
    if (!code)
        return result;
    Kernel *ours = malloc(sizeof *ours);
    pthread_mutex_lock(&kernels_lock);
    *ours = (Kernel){.handle = *handle, .call.code = code, .next = kernels};
    kernels = ours;
    pthread_mutex_unlock(&kernels_lock);
    return result;
}

ze_result_t zeKernelDestroy(ze_kernel_handle_t handle) {
    pthread_mutex_lock(&kernels_lock);
    Kernel **link = link_to(handle);
    Kernel *ours = *link;
    if (ours)
        *link = ours->next;
    pthread_mutex_unlock(&kernels_lock);
    free(ours);
    return REAL(zeKernelDestroy)(handle);
}

ze_result_t zeKernelSetArgumentValue(ze_kernel_handle_t handle, uint32_t index, size_t size,
                                     const void *value) {
    Call *call = call_of(handle);
    if (call && !set_argument(call, index, size, value))
        return ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_SIZE;
    return REAL(zeKernelSetArgumentValue)(handle, index, size, value);
}

typedef struct {
    Work work;
    Call call;
    uint32_t groups;
} Launch;

static void run_groups(void *launch) {
    run_on_host(&((Launch *)launch)->call, ((Launch *)launch)->groups);
}

static void run_launch(Work *work, const Space *space) {
    Launch *launch = (Launch *)work;
    Window windows[MOST_ARGUMENTS] = {0};
    bool uses_peer = false;
    for (uint i = 0; i < MOST_ARGUMENTS; i++) {
        void **pointer = pointer_argument(&launch->call, i);
        if (pointer) {
            windows[i] = xe_open_window(space, *pointer);
            *pointer = windows[i].argument;
            uses_peer |= windows[i].on_peer;
        }
    }
    /* Each of our kernels writes through its first argument. */
    xe_run_kernel(run_groups, launch, windows[0], uses_peer);
    for (uint i = 0; i < MOST_ARGUMENTS; i++)
        xe_close_window(windows[i]);
}

ze_result_t zeCommandListAppendLaunchKernel(List list, ze_kernel_handle_t handle,
                                            const ze_group_count_t *groups, EVENT_PARAMETERS) {
    Call *call = call_of(handle);
    Launch *launch = new_work(sizeof *launch, list, call ? run_launch : NULL);
    if (call) {
        launch->call = *call;
        launch->groups = groups->groupCountX;
    }
    return APPEND(launch, REAL(zeCommandListAppendLaunchKernel)(list, handle, groups, EVENTS));
}
