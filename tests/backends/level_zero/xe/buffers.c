/* Buffer objects.
 *
 * - A buffer is a memory file, so untouched pages cost nothing, and its descriptor serves as its dma-buf.
 * - The file's name says whose memory it is, which an importer in another process can read too.
 * - Its handle and each of its bindings hold one reference.
 * - A real buffer takes no descriptor. Ours lie from FIRST_DESCRIPTOR up, where tests do not count them.
 */
#include "xe.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/resource.h>

#define FILE_NAME "xe-buffer:%d"

enum { FIRST_DESCRIPTOR = 1024, HANDLE_SHIFT = 40 };

Buffer *live_buffers;
static Table handles;

void prepare_descriptors(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
    /* Growing the table of descriptors takes many milliseconds once there are threads. */
    close(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, MIN(limit.rlim_max - 1, 4 * FIRST_DESCRIPTOR)));
}

static int add_buffer(Buffer described, int file, uint32_t *handle) {
    struct stat status;
    fstat(file, &status);
    int descriptor = fcntl(file, F_DUPFD_CLOEXEC, FIRST_DESCRIPTOR);
    if (descriptor < 0)
        return ENOMEM;
    char *bytes = system_mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (bytes == MAP_FAILED) {
        close(descriptor);
        return ENOMEM;
    }

    Buffer *buffer = checked(malloc(sizeof *buffer));
    *buffer = described;
    buffer->descriptor = descriptor;
    buffer->inode = status.st_ino;
    buffer->size = status.st_size;
    buffer->bytes = bytes;
    buffer->references = 1;
    buffer->next = live_buffers;
    if (live_buffers)
        live_buffers->previous = buffer;
    live_buffers = buffer;
    *handle = table_add(&handles, buffer);
    return 0;
}

void release_buffer(Buffer *buffer) {
    if (--buffer->references)
        return;
    if (buffer->next)
        buffer->next->previous = buffer->previous;
    if (buffer->previous)
        buffer->previous->next = buffer->next;
    else
        live_buffers = buffer->next;
    munmap(buffer->bytes, buffer->size);
    close(buffer->descriptor);
    free(buffer);
}

Buffer *find_buffer(int card, uint32_t handle) {
    Buffer *buffer = table_get(&handles, handle);
    return buffer && buffer->card == card ? buffer : NULL;
}

bool is_on_peer(const Buffer *buffer) {
    return buffer->home != SYSTEM_MEMORY && buffer->home != buffer->card;
}

uint64_t device_bytes(int card) {
    uint64_t total = 0;
    for (Buffer *buffer = live_buffers; buffer; buffer = buffer->next)
        if (buffer->home == card && !buffer->imported)
            total += buffer->size;
    return total;
}

int create_buffer(int card, struct drm_xe_gem_create *request) {
    if (!request->size || request->size % PAGE_BYTES)
        return EINVAL;
    Buffer described = {.card = card, .home = request->placement & DEVICE_REGION ? card : SYSTEM_MEMORY};
    char name[32];
    snprintf(name, sizeof name, FILE_NAME, described.home);
    int file = memfd_create(name, MFD_CLOEXEC);
    if (file < 0)
        return ENOMEM;
    int error = ftruncate(file, request->size) ? ENOMEM : add_buffer(described, file, &request->handle);
    close(file);
    return error;
}

int close_buffer(int card, struct drm_gem_close *request) {
    if (!find_buffer(card, request->handle))
        return EINVAL;
    release_buffer(table_remove(&handles, request->handle));
    return 0;
}

int give_mmap_offset(int card, struct drm_xe_gem_mmap_offset *request) {
    if (request->flags)
        return EINVAL;
    if (!find_buffer(card, request->handle))
        return ENOENT;
    request->offset = (uint64_t)request->handle << HANDLE_SHIFT;
    return 0;
}

/* Turns an offset into the node into one into the buffer that is returned. */
Buffer *buffer_at_offset(int card, off_t *offset) {
    uint32_t handle = *offset >> HANDLE_SHIFT;
    *offset -= (off_t)handle << HANDLE_SHIFT;
    return find_buffer(card, handle);
}

int export_buffer(int card, struct drm_prime_handle *request) {
    Buffer *buffer = find_buffer(card, request->handle);
    if (!buffer)
        return ENOENT;
    request->fd = fcntl(buffer->descriptor, request->flags & DRM_CLOEXEC ? F_DUPFD_CLOEXEC : F_DUPFD, 0);
    return request->fd < 0 ? errno : 0;
}

static bool read_home(int descriptor, int *home) {
    char link[32];
    char name[64] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, name, sizeof name - 1) > 0 && sscanf(name, "/memfd:" FILE_NAME, home) == 1;
}

int import_buffer(int card, struct drm_prime_handle *request) {
    struct stat status;
    if (fstat(request->fd, &status))
        return EBADF;
    Buffer described = {.card = card, .imported = true};
    if (!read_home(request->fd, &described.home))
        return EINVAL;
    /* A card has one handle for a buffer, however often it is imported. */
    for (uint32_t handle = 1; handle <= handles.capacity; handle++) {
        Buffer *known = find_buffer(card, handle);
        if (known && known->inode == status.st_ino) {
            request->handle = handle;
            return 0;
        }
    }
    return add_buffer(described, request->fd, &request->handle);
}
