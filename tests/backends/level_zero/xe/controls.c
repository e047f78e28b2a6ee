/* The settings, which __init__.py lists, and the functions behind its class `Xe`. */
#include "xe.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

Settings settings;
Counts counts;
pthread_mutex_t device_lock = PTHREAD_MUTEX_INITIALIZER;

typedef struct {
    const void *list; /* null once a soft hold has given way */
    bool soft;
} Hold;

static Table holds;

static void lock(void) {
    pthread_mutex_lock(&device_lock);
}

static void unlock(void) {
    pthread_mutex_unlock(&device_lock);
}

static void start_child(void) {
    forget_batches();
    unlock();
}

static uint64_t number_from(const char *variable, uint64_t otherwise) {
    const char *text = getenv(variable);
    return text && *text ? strtoull(text, NULL, 10) : otherwise;
}

__attribute__((constructor)) static void start(void) {
    const char *gpu = getenv("XE_GPU") ?: "bmg";
    if (strcmp(gpu, "bmg") && strcmp(gpu, "lnl"))
        die("XE_GPU is %s; choose bmg or lnl", gpu);
    settings = (Settings){
        .integrated = !strcmp(gpu, "lnl"),
        .cards = number_from("XE_CARDS", 1),
        .device_memory = number_from("XE_VRAM_MB", 6 << 10) << 20,
        .patience_ns = number_from("XE_PATIENCE_US", 5000) * 1000,
        .denied = number_from("XE_EACCES", 0),
        .trace = number_from("XE_TRACE", 0),
    };
    prepare_descriptors();
    pthread_atfork(lock, unlock, start_child);
}

uint64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

uint64_t clock_ticks(void) {
    return (unsigned __int128)nanoseconds() * CLOCK_HERTZ / 1000000000;
}

static void say(const char *format, va_list arguments) {
    char line[256];
    vsnprintf(line, sizeof line, format, arguments);
    fprintf(stderr, "xe: %s\n", line);
}

void trace(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (settings.trace)
        say(format, arguments);
    va_end(arguments);
}

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    abort();
}

void *checked(void *allocation) {
    if (!allocation || allocation == MAP_FAILED)
        die("the stand-in is out of memory");
    return allocation;
}

bool is_held(const void *list) {
    for (uint32_t handle = 1; handle <= holds.capacity; handle++) {
        Hold *hold = table_get(&holds, handle);
        if (hold && hold->list == list)
            return true;
    }
    return false;
}

void end_soft_holds(void) {
    for (uint32_t handle = 1; handle <= holds.capacity; handle++) {
        Hold *hold = table_get(&holds, handle);
        if (hold && hold->soft) {
            *hold = (Hold){0};
            wake_runner();
        }
    }
}

EXPORT uint32_t xe_hold(const void *list, bool soft) {
    Hold *hold = checked(malloc(sizeof *hold));
    *hold = (Hold){list, soft};
    lock();
    uint32_t handle = table_add(&holds, hold);
    unlock();
    return handle;
}

EXPORT void xe_release(uint32_t handle) {
    lock();
    free(table_remove(&holds, handle));
    wake_runner();
    unlock();
}

EXPORT void xe_corrupt_peer_copies(bool corrupt) {
    lock();
    settings.corrupt_peer_copies = corrupt;
    unlock();
}

EXPORT uint64_t xe_device_bytes(int card) {
    lock();
    uint64_t total = device_bytes(card);
    unlock();
    return total;
}

EXPORT uint64_t xe_imported_bytes(int card) {
    uint64_t total = 0;
    lock();
    for (Buffer *buffer = live_buffers; buffer; buffer = buffer->next)
        if (buffer->card == card && is_on_peer(buffer))
            total += buffer->size;
    unlock();
    return total;
}

static bool is_first_of_its_file(const Buffer *buffer) {
    for (Buffer *other = buffer->next; other; other = other->next)
        if (other->inode == buffer->inode)
            return false;
    return true;
}

EXPORT uint64_t xe_buffer_bytes(void) {
    uint64_t total = 0;
    lock();
    for (Buffer *buffer = live_buffers; buffer; buffer = buffer->next)
        if (!buffer->imported || is_first_of_its_file(buffer))
            total += buffer->size;
    unlock();
    return total;
}

static uint64_t read_count(const uint64_t *count) {
    lock();
    uint64_t value = *count;
    unlock();
    return value;
}

EXPORT uint64_t xe_copies(void) {
    return read_count(&counts.copies);
}

EXPORT uint64_t xe_kernels_not_run(void) {
    return read_count(&counts.kernels_not_run);
}
