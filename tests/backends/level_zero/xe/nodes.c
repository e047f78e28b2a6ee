/* The render nodes, /dev/dri/renderD128 and up. The machine's own are hidden.
 *
 * An open node is an empty memory file whose size names its card. So a copy of the descriptor works too, and
 * closing one needs no record here, which a child of vfork could not safely change.
 */
#undef _FORTIFY_SOURCE
#include "xe.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#define NODES "/dev/dri/"
#define DRIVER_NAME "xe"

enum { FIRST_RENDER_NODE = 128, NO_CARD = -1 };
static const off_t SIZE_OF_FIRST_NODE = 0x7865786578650000;

static int fail_with(int error) {
    errno = error;
    return -1;
}

static int card_of(int descriptor) {
    struct stat status;
    if (descriptor < 0 || fstat(descriptor, &status))
        return NO_CARD;
    off_t card = status.st_size - SIZE_OF_FIRST_NODE;
    return 0 <= card && card < settings.cards ? card : NO_CARD;
}

static int open_node(const char *name, int flags) {
    int number = 0;
    sscanf(name, "renderD%d", &number);
    int card = number - FIRST_RENDER_NODE;
    if (card < 0 || card >= settings.cards)
        return fail_with(ENOENT);
    if (settings.denied)
        return fail_with(EACCES);
    int descriptor = memfd_create("xe-node", flags & O_CLOEXEC ? MFD_CLOEXEC : 0);
    if (descriptor >= 0 && ftruncate(descriptor, SIZE_OF_FIRST_NODE + card))
        die("cannot size a node: %m");
    return descriptor;
}

EXPORT int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    bool creates = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = creates ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    if (!strncmp(path, NODES, strlen(NODES)))
        return open_node(path + strlen(NODES), flags);
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

/* Fortified programs call this when they give no mode. */
EXPORT int __open_2(const char *path, int flags) {
    return open(path, flags, 0);
}

EXPORT typeof(open64) open64 __attribute__((alias("open")));
EXPORT typeof(__open_2) __open64_2 __attribute__((alias("__open_2")));

void *system_mmap(void *address, size_t size, int protection, int flags, int descriptor, off_t offset) {
    return (void *)syscall(SYS_mmap, address, size, protection, flags, descriptor, offset);
}

EXPORT void *mmap(void *address, size_t size, int protection, int flags, int descriptor, off_t offset) {
    int card = card_of(descriptor);
    if (card == NO_CARD)
        return system_mmap(address, size, protection, flags, descriptor, offset);

    void *mapped = MAP_FAILED;
    pthread_mutex_lock(&device_lock);
    Buffer *buffer = buffer_at_offset(card, &offset);
    if (buffer)
        mapped = system_mmap(address, size, protection, flags, buffer->descriptor, offset);
    else
        errno = EINVAL;
    pthread_mutex_unlock(&device_lock);
    return mapped;
}

EXPORT typeof(mmap64) mmap64 __attribute__((alias("mmap")));

static int give_version(struct drm_version *version) {
    if (version->name)
        memcpy(version->name, DRIVER_NAME, MIN(version->name_len, sizeof DRIVER_NAME));
    version->name_len = strlen(DRIVER_NAME);
    return 0;
}

/* The only property is whether the queue has been banned for hanging. */
static int give_queue_property(struct drm_xe_exec_queue_get_property *property) {
    property->value = false;
    return 0;
}

static int serve(int card, uint32_t request, void *argument) {
    switch (request) {
    case DRM_IOCTL_VERSION:
        return give_version(argument);
    case DRM_IOCTL_XE_DEVICE_QUERY:
        return answer_query(card, argument);
    case DRM_IOCTL_XE_GEM_CREATE:
        return create_buffer(card, argument);
    case DRM_IOCTL_GEM_CLOSE:
        return close_buffer(card, argument);
    case DRM_IOCTL_XE_GEM_MMAP_OFFSET:
        return give_mmap_offset(card, argument);
    case DRM_IOCTL_PRIME_HANDLE_TO_FD:
        return export_buffer(card, argument);
    case DRM_IOCTL_PRIME_FD_TO_HANDLE:
        return import_buffer(card, argument);
    case DRM_IOCTL_XE_VM_CREATE:
        return create_space(card, argument);
    case DRM_IOCTL_XE_VM_DESTROY:
        return destroy_space(argument);
    case DRM_IOCTL_XE_VM_BIND:
        return change_bindings(argument);
    case DRM_IOCTL_XE_EXEC_QUEUE_CREATE:
        return create_queue(argument);
    case DRM_IOCTL_XE_EXEC_QUEUE_DESTROY:
        return destroy_queue(argument);
    case DRM_IOCTL_XE_EXEC_QUEUE_GET_PROPERTY:
        return give_queue_property(argument);
    case DRM_IOCTL_XE_EXEC:
        return submit_batch(argument);
    case DRM_IOCTL_XE_WAIT_USER_FENCE:
        return wait_for_fence(argument);
    default:
        return EINVAL;
    }
}

EXPORT int ioctl(int descriptor, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    int card = _IOC_TYPE(request) == DRM_IOCTL_BASE ? card_of(descriptor) : NO_CARD;
    if (card == NO_CARD)
        return syscall(SYS_ioctl, descriptor, request, argument);

    pthread_mutex_lock(&device_lock);
    int error = serve(card, request, argument);
    pthread_mutex_unlock(&device_lock);
    if (!error)
        return 0;
    trace("card %d refused ioctl %#lx: %s", card, _IOC_NR(request), strerror(error));
    return fail_with(error);
}
