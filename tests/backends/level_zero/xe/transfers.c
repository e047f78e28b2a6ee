/* Moving bytes through GPU addresses, for the copy engine and for what stands in for kernels. */
#include "xe.h"

enum { CORRUPTION = 0x5a };

static void corrupt(char *bytes, uint64_t size) {
    for (uint64_t i = 0; i < size; i++)
        bytes[i] ^= CORRUPTION;
}

void copy_bytes(const Space *space, uint64_t to, uint64_t from, uint64_t size) {
    for (uint64_t done = 0; done < size;) {
        Span target = span_at(space, to + done, "the destination of a copy");
        Span source = span_at(space, from + done, "the source of a copy");
        uint64_t part = MIN(size - done, MIN(target.size, source.size));
        memmove(target.bytes, source.bytes, part);
        if (settings.corrupt_peer_copies && (target.on_peer || source.on_peer))
            corrupt(target.bytes, part);
        done += part;
    }
}

static void repeat(char *bytes, uint64_t size, const char *pattern, size_t width, size_t phase) {
    if (width == 1) {
        memset(bytes, *pattern, size);
        return;
    }
    for (size_t i = 0; i < MIN(width, size); i++)
        bytes[i] = pattern[(phase + i) % width];
    for (uint64_t done = width; done < size; done *= 2)
        memcpy(bytes + done, bytes, MIN(done, size - done));
}

void fill_bytes(const Space *space, uint64_t to, const void *pattern, size_t width, uint64_t size) {
    for (uint64_t done = 0; done < size;) {
        Span target = span_at(space, to + done, "the destination of a fill");
        uint64_t part = MIN(size - done, target.size);
        repeat(target.bytes, part, pattern, width, done % width);
        if (settings.corrupt_peer_copies && target.on_peer)
            corrupt(target.bytes, part);
        done += part;
    }
}

void xe_copy(const Space *space, void *to, const void *from, size_t size) {
    copy_bytes(space, address_of_pointer(space, to), address_of_pointer(space, from), size);
}

void xe_fill(const Space *space, void *to, const void *pattern, size_t width, size_t size) {
    fill_bytes(space, address_of_pointer(space, to), pattern, width, size);
}

static bool buffers_adjoin(const Binding *left, const Binding *right) {
    return left->buffer && right->buffer && left->address + left->size == right->address;
}

/* Pages of virtual memory are buffers of their own, so those that adjoin are mapped side by side. */
Window xe_open_window(const Space *space, const void *pointer) {
    const char *use = "an argument of a kernel";
    uint64_t address = address_of_pointer(space, pointer);
    Span span = span_at(space, address, use);
    const Binding *binding = binding_at(space, address, use);
    const Binding *first = binding;
    const Binding *last = binding;
    while (first > space->bindings && buffers_adjoin(first - 1, first))
        first--;
    while (last + 1 < space->bindings + space->count && buffers_adjoin(last, last + 1))
        last++;

    Window window = {
        .argument = span.bytes,
        .start = binding->bytes,
        .size = last->address + last->size - first->address,
        .on_peer = span.on_peer,
        .mapped = first != last,
    };
    if (!window.mapped)
        return window;
    window.start = checked(system_mmap(NULL, window.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    window.argument = window.start + (binding->address - first->address) + (span.bytes - binding->bytes);
    for (const Binding *each = first; each <= last; each++) {
        char *place = window.start + (each->address - first->address);
        checked(system_mmap(place, each->size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                            each->buffer->descriptor, each->bytes - each->buffer->bytes));
    }
    return window;
}

void xe_close_window(Window window) {
    if (window.mapped)
        munmap(window.start, window.size);
}

void xe_run_kernel(void (*kernel)(void *), void *call, Window target, bool uses_peer) {
    if (!uses_peer || !settings.corrupt_peer_copies) {
        kernel(call);
        return;
    }
    /* Only a comparison tells which bytes a kernel has written. */
    char *before = memcpy(checked(malloc(target.size)), target.start, target.size);
    kernel(call);
    for (size_t i = 0; i < target.size; i++)
        if (target.start[i] != before[i])
            corrupt(&target.start[i], 1);
    free(before);
}
