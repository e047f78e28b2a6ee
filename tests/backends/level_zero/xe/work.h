/* What the stand-in offers to loader_shim.c. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef struct Space Space;

/* One append to an immediate list. The driver may make any number of batches and kernels of it. */
typedef struct Work {
    const void *list;
    /* Does the whole append's job, when the first of its kernels is reached. It is null if nothing can. */
    void (*stand_in)(struct Work *work, const Space *space);
    bool done;
    _Atomic int references;
} Work;

/* Batches that this thread submits between these calls belong to `work`, which is from malloc and is freed
 * after the last of them. The first call returns what the second needs. */
EXPORT Work *xe_begin_append(Work *work);
EXPORT void xe_end_append(Work *outer);

/* While this is set, the driver's looks at a fence on this thread are no wait, and make no batch run. */
EXPORT void xe_set_polling(bool polling);

/* The rest is for a `stand_in`. Its pointers are those that the application gave to Level Zero. */

EXPORT void xe_copy(const Space *space, void *to, const void *from, size_t size);
EXPORT void xe_fill(const Space *space, void *to, const void *pattern, size_t width, size_t size);

/* The memory around a kernel's argument, as one range of the host's addresses. */
typedef struct {
    char *argument;
    char *start;
    size_t size;
    bool on_peer;
    bool mapped;
} Window;

EXPORT Window xe_open_window(const Space *space, const void *pointer);
EXPORT void xe_close_window(Window window);

/* Calls `kernel`, which writes to `target`. What it writes is wrong if it goes over a corrupting link. */
EXPORT void xe_run_kernel(void (*kernel)(void *), void *call, Window target, bool uses_peer);
