/* The fake libcuda's queues. Work runs only when a wait or a query forces it, and finds its memory only then. */

typedef struct Work {
    enum { COPY, FILL, WAIT, LAUNCH, STAMP, RELEASE, SPIN } verb;
    uint64_t dst, src, size;
    char *snapshot;
    uint32_t value, width;
    bool dst_pageable, src_pageable;
    CUstream awaited;
    uint64_t position;
    CUevent event;
    double time;
    Launch launch;
    CUmodule module;
    struct Hold *holds;
    /* If it was captured, the serial of the newest region at the time. */
    uint64_t captured_at;
    struct Work *next;
} Work;

static Work *running;
static long spinning;

static void release_all(struct Hold *holds);

static CUstream new_stream(CUcontext context) {
    return streams = NEW(struct CUstream_st, context, .next = streams);
}

static Work *new_wait(CUstream stream, uint64_t position) {
    return NEW(Work, WAIT, .awaited = stream, .position = position);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* Stricter: a replay faults on an allocation that only happens to lie where the captured one did. The pages of a
 * reserved range may be replaced, as in CUDA. */
static bool is_newer_than_capture(Region *region) {
    if (!running || !running->captured_at) return false;
    if (region->type == MAPPED) region = overlapping(&reservations, region->base, 1);
    return region->serial > running->captured_at;
}

/* Where the device finds an address's bytes, cutting `size` to the end of their region. NULL is a fault. */
static char *reach(CUcontext context, uint64_t address, uint64_t *size, bool writing) {
    Region *region = region_at(address);
    if (!region || (writing && region->read_only) || is_newer_than_capture(region)) return NULL;
    if (region->type == MAPPED && !region->open_to[context->device]) return NULL;
    if (region->type == DEVICE && region->device != context->device && !context->peers[region->device]) return NULL;
    uint64_t offset = address - region->base;
    if (*size > region->size - offset) *size = region->size - offset;
    return region->bytes + offset;
}

/* CUDA stages a copy of a peer's plain memory that it has no access to. It promises that for nothing else. */
static CUcontext carrier(CUcontext context, uint64_t address) {
    Region *region = region_at(address);
    bool closed = region && region->type == DEVICE && region->device != context->device && !context->peers[region->device];
    return closed ? &primary[region->device] : context;
}

static bool is_direct_between_devices(CUcontext context, uint64_t dst, uint64_t src) {
    Region *to = region_at(dst), *from = region_at(src);
    return to && from && to->type & (DEVICE | MAPPED) && from->type & (DEVICE | MAPPED) && to->device != from->device &&
           carrier(context, dst) == context && carrier(context, src) == context;
}

/* A side that is `pageable` is the host's own pointer. */
static bool move(CUcontext context, uint64_t dst, bool dst_pageable, uint64_t src, bool src_pageable, uint64_t size) {
    for (uint64_t step; (step = size); dst += step, src += step, size -= step) {
        char *to = dst_pageable ? (char *)dst : reach(carrier(context, dst), dst, &step, true);
        char *from = src_pageable ? (char *)src : reach(carrier(context, src), src, &step, false);
        if (!to || !from) return false;
        memmove(to, from, step);
        if (!is_direct_between_devices(context, dst, src)) continue;
        peer_copies++;
        to[step / 2] ^= peers_corrupt;
    }
    return true;
}

static bool repeat(CUcontext context, Work *work) {
    for (uint64_t done = 0, step; (step = work->size - done); done += step) {
        char *to = reach(context, work->dst + done, &step, true);
        if (!to) return false;
        memcpy(to, &work->value, work->width);
        for (uint64_t have = work->width; have < step; have *= 2)
            memcpy(to + have, to, have < step - have ? have : step - have);
    }
    return true;
}

static bool is_mapped(uint64_t address, uint64_t size) {
    uint64_t start = address & -(uint64_t)getpagesize();
    return !msync((void *)start, address + size - start, MS_ASYNC);
}

static bool touch_memory(CUcontext context, Work *work) {
    if (work->verb == FILL) return repeat(context, work);
    if (work->verb == LAUNCH) return run_launch(&work->launch, context);
    if (work->captured_at && work->dst_pageable && !is_mapped(work->dst, work->size)) return false;
    if (work->captured_at && work->src_pageable && !is_mapped(work->src, work->size)) return false;
    return move(context, work->dst, work->dst_pageable, work->src, work->src_pageable, work->size);
}

static CUresult run(CUstream stream, uint64_t position) {
    CUcontext context = stream->context;
    while (stream->done < position) {
        Work *work = stream->first;
        CUevent event = work->event;
        running = work;
        if (work->verb == WAIT) run(work->awaited, work->position);
        else if (work->verb == RELEASE) release_all(work->holds);
        else if (work->verb == SPIN) spinning--;
        else if (work->verb == STAMP) {
            if (event->stream == stream && event->position == stream->done + 1) event->time = work->time ?: now();
        } else if (work->captured_at && work->module && !work->module->context)
            violation("a replay", "launched a kernel whose module is unloaded");
        else if (!touch_memory(context, work))
            violation(work->captured_at ? "a replay" : "queued work",
                      "touched memory that is freed, misaligned or out of its reach");
        running = NULL;
        stream->first = work->next;
        stream->done++;
        free(work->snapshot);
        free(work);
    }
    return context->lost;
}

/* Whether a long kernel holds up this position. It ends after many queries, so a wait outlasts it and a probe does not. */
static bool is_behind_spin(CUstream stream, uint64_t position) {
    Work *work = stream->first;
    for (uint64_t at = stream->done; spinning && at < position; at++, work = work->next) {
        if (work->verb == SPIN && work->value) return work->value--, true;
        if (work->verb == WAIT && work->awaited && is_behind_spin(work->awaited, work->position)) return true;
    }
    return false;
}

/* A query finds pending work unfinished, and lets it finish in time for the next. */
static CUresult query(CUstream stream, uint64_t position) {
    if (stream->done >= position) return stream->context->lost;
    if (!held && !is_behind_spin(stream, position)) run(stream, position);
    return CUDA_ERROR_NOT_READY;
}

static void append(CUstream stream, Work *work) {
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->queued++;
}

static void follow_tied_streams(CUstream stream) {
    if (!blocking_streams || !(stream->blocking || is_legacy(stream))) return;
    for (CUstream other = streams; other; other = other->next)
        if (other->done < other->queued && are_tied(stream, other)) append(stream, new_wait(other, other->queued));
}

static CUresult enqueue(CUstream stream, Work *work) {
    if (stream->capture) {
        work->captured_at = last_serial;
        return add_node(stream, work, NULL);
    }
    follow_tied_streams(stream);
    append(stream, work);
    return CUDA_SUCCESS;
}

/* For calls that CUDA makes wait for all work in the context. Running that work would hide a use after free. */
static void stall(void) {
    for (CUstream stream = streams; stream; stream = stream->next)
        stalls += stream->context == current && stream->done < stream->queued;
}

static CUresult resolve(CUstream *stream) {
    REQUIRE(*stream != CU_STREAM_PER_THREAD);
    if (!*stream || *stream == CU_STREAM_LEGACY) {
        if (!current->default_stream) current->default_stream = new_stream(current);
        *stream = current->default_stream;
    }
    REQUIRE(!(*stream)->dead && (*stream)->context->references);
    return (*stream)->context->lost;
}

#define ENTER_STREAM ENTER_CONTEXT; TRY(resolve(&stream)); TRY(check_legacy(stream, false))

/* As in CUDA, a range is judged by its first byte, and must end in the same allocation. */
static bool leaves_allocation(uint64_t address, uint64_t size) {
    Region *region = region_at(address);
    if (region && region->type == MAPPED) region = overlapping(&reservations, address, 1);
    return region && address + size > region->base + region->size;
}

static bool is_host(Region *region) { return !region || region->type & (PINNED | REGISTERED); }

static bool spans_mappings(uint64_t address, uint64_t size) {
    Region *region = region_at(address);
    return region && region->type == MAPPED && region != region_at(address + size - 1);
}

/* `to` and `from` are the regions in which the whole copy starts. */
static CUresult queue_copy(CUstream stream, uint64_t dst, Region *to, uint64_t src, Region *from, size_t size) {
    REQUIRE(size > 0 && (dst + size <= src || src + size <= dst));
    REQUIRE((to || !overlapping(&reservations, dst, 1)) && (from || !overlapping(&reservations, src, 1)));
    /* A graph keeps the address of pageable memory, not its bytes, and uses it at each replay. */
    if (stream->capture)
        return enqueue(stream, NEW(Work, COPY, dst, src, size, .dst_pageable = !to, .src_pageable = !from));
    if (!to || (is_host(to) && is_host(from))) {
        follow_tied_streams(stream);
        run(stream, stream->queued);
        REQUIRE(move(stream->context, dst, is_host(to), src, is_host(from), size));
        return CUDA_SUCCESS;
    }
    char *snapshot = from ? NULL : memcpy(malloc(size), (void *)src, size);
    if (snapshot) src = (uint64_t)snapshot;
    return enqueue(stream, NEW(Work, COPY, dst, src, size, snapshot, .src_pageable = !from));
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream) {
    LOCKED;
    /* CUDA 13.0 wants a context for these copies alone, and says so with this status. */
    REFUSE_IF(!current && (spans_mappings(dst, size) || spans_mappings(src, size)), CUDA_ERROR_INVALID_VALUE);
    TRY(admit(__func__, true));
    TRY(resolve(&stream));
    TRY(check_legacy(stream, false));
    REFUSE_IF(leaves_allocation(dst, size) || leaves_allocation(src, size), CUDA_ERROR_INVALID_VALUE);
    return queue_copy(stream, dst, region_at(dst), src, region_at(src), size);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream) {
    ENTER_STREAM;
    uint64_t dst = copy->dstDevice, src = copy->srcDevice, width = copy->WidthInBytes, last = copy->Height - 1;
    REQUIRE(copy->dstMemoryType == CU_MEMORYTYPE_UNIFIED && copy->srcMemoryType == CU_MEMORYTYPE_UNIFIED);
    REQUIRE(copy->Height > 0 && !(copy->dstXInBytes | copy->dstY | copy->srcXInBytes | copy->srcY));
    REQUIRE(width <= copy->dstPitch && copy->dstPitch <= MAX_PITCH);
    REQUIRE(width <= copy->srcPitch && copy->srcPitch <= MAX_PITCH);
    REFUSE_IF(leaves_allocation(dst, last * copy->dstPitch + width), CUDA_ERROR_INVALID_VALUE);
    REFUSE_IF(leaves_allocation(src, last * copy->srcPitch + width), CUDA_ERROR_INVALID_VALUE);
    Region *to = region_at(dst), *from = region_at(src);
    for (uint64_t row = 0; row <= last; row++)
        TRY(queue_copy(stream, dst + row * copy->dstPitch, to, src + row * copy->srcPitch, from, width));
    return CUDA_SUCCESS;
}

static CUresult queue_fill(CUstream stream, uint64_t dst, uint32_t value, uint32_t width, size_t count) {
    REQUIRE(stream->context == current && count > 0 && dst % width == 0);
    REFUSE_IF(!region_at(dst) || leaves_allocation(dst, width * count), CUDA_ERROR_INVALID_VALUE);
    return enqueue(stream, NEW(Work, FILL, dst, .size = width * count, .value = value, .width = width));
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t count, CUstream stream) {
    ENTER_STREAM;
    return queue_fill(stream, dst, value, 1, count);
}

CUresult cuMemsetD16Async(CUdeviceptr dst, unsigned short value, size_t count, CUstream stream) {
    ENTER_STREAM;
    return queue_fill(stream, dst, value, 2, count);
}

CUresult cuMemsetD32Async(CUdeviceptr dst, unsigned value, size_t count, CUstream stream) {
    ENTER_STREAM;
    return queue_fill(stream, dst, value, 4, count);
}

/* Queue a long kernel. */
CUresult fake_spin(CUstream stream) {
    ENTER_STREAM;
    spinning++;
    return enqueue(stream, NEW(Work, SPIN, .value = 250));
}

long fake_spinning(void) { return spinning; }
