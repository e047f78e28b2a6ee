/* Two-dimensional copies. They have no rule on alignment, and none of them knows managed memory.

   The odd build refuses uploads, reports success for downloads that it does not make, and packs the runs of
   a copy within the device. */

enum { MAX_WIDTH = 5000000, MAX_HEIGHT = 5 << 20 };

static int is_managed(const void *address) {
    Block *block = overlapping(address, 1);
    return block && block->place == MANAGED;
}

static int check_runs(Task task, size_t height, int kind) {
    REQUIRE(task.size && height, PARAM_INVALID, "an empty copy, which older releases refuse");
    REQUIRE(task.size <= task.dst_pitch && task.size <= task.src_pitch, INVALID_PARAM, "a run over its pitch");
    REQUIRE(task.size <= MAX_WIDTH && height <= MAX_HEIGHT, PARAM_INVALID, "a copy too wide or too high");
    REQUIRE(kind >= 1 && kind <= 3, INVALID_PARAM, "a two-dimensional copy without a device side");
    REQUIRE(!is_managed(task.dst) && !is_managed(task.src), PARAM_INVALID, "runs of managed memory");
    TRY(check_side(task.dst, task.more * task.dst_pitch + task.size, kind & 1, kind != 3));
    TRY(check_side(task.src, task.more * task.src_pitch + task.size, kind & 2, kind != 3));
    return ODD && kind == 1 ? fail(NOT_SUPPORTED, "the driver has no two-dimensional copy") : 0;
}

#define RUNS (Task){COPY, dst, src, width, .more = height - 1, .dst_pitch = dst_pitch, .src_pitch = src_pitch}

/* Waits for no stream. */
int aclrtMemcpy2d(char *dst, size_t dst_pitch, char *src, size_t src_pitch, size_t width, size_t height,
                  int kind) {
    ENTER(CONTEXT);
    REQUIRE(kind != 3, NOT_SUPPORTED, "a blocking two-dimensional copy within the device");
    TRY(check_runs(RUNS, height, kind));
    if (!ODD) copy_runs(&RUNS);
    return 0;
}

int aclrtMemcpy2dAsync(char *dst, size_t dst_pitch, char *src, size_t src_pitch, size_t width, size_t height,
                       int kind, void *handle) {
    ENTER(CONTEXT);
    if (OLD && kind == 3) return fail(INVALID_PARAM, "no such direction before CANN 9.0");
    if (OLD && !handle) return fail(PARAM_INVALID, "no default stream before CANN 9.0");
    OWN_STREAM(handle);
    TRY(check_runs(RUNS, height, kind));
    /* Between PCIe peers, the runtime reports success and queues a task whose descriptor it never fills in. */
    REQUIRE(!is_elsewhere(dst) && !is_elsewhere(src), PARAM_INVALID, "queued runs of another device's memory");
    if (kind != 3) {
        char *host = kind == 1 ? src : dst;
        size_t span = (height - 1) * (kind == 1 ? src_pitch : dst_pitch) + width;
        REQUIRE(containing(host, span), PARAM_INVALID, "a pageable asynchronous copy");
        if (!ODD) submit(stream, RUNS);
        return 0;
    }
    const char *chip = aclrtGetSocName();
    REQUIRE(!chip || (strncmp(chip, "Ascend310", 9) && strcmp(chip, "Ascend910A") && strcmp(chip, "Ascend910B")),
            PARAM_INVALID, "runs within the device, on a chip that is documented to lack them");
    /* Each run is a task, and takes a place in the stream. */
    for (size_t row = 0; row < height; row++)
        submit(stream, (Task){COPY, dst + row * (ODD ? width : dst_pitch), src + row * src_pitch, width});
    return 0;
}
