/* Allocation, copies, fills, pointer queries and registration. */

typedef struct {
    int32_t name;
    union {
        uint16_t module;
        uint32_t device;
        uint8_t padding[8];
    } value;
} Attribute;

typedef struct {
    Attribute *attributes;
    size_t count;
} Config;

typedef struct {
    uint32_t id;
    int32_t type;
    uint32_t page_size, reserved[4];
} PointerAttributes;

/* The arguments of the latest allocator call; -1 for one that it does not have. */
typedef struct {
    const char *call;
    int64_t size, policy, module;
} Request;

Request fake_request;
long fake_requests;

static int allocate(const char *call, enum Place place, void **out, size_t size, int policy, Config *config) {
    fake_request = (Request){call, size, policy, -1};
    fake_requests++;
    REQUIRE(out && size, INVALID_PARAM, "an allocation without a result or a size");
    REQUIRE(!config || config->attributes, PARAM_INVALID, "a config without attributes");
    for (size_t i = 0; config && i < config->count; i++) {
        Attribute attribute = config->attributes[i];
        unsigned name = attribute.name;
        int known = place == PINNED ? name == 1 || name == 3 : name <= 2;
        REQUIRE(known, PARAM_INVALID, "an attribute that this allocator does not take");
        REQUIRE(attribute.name != 2 || attribute.value.device == current->device, PARAM_INVALID,
                "an allocation on another device");
        if (attribute.name == 1) fake_request.module = attribute.value.module;
    }
    if (size > CAPACITY - (place == PINNED ? 0 : used[current->device])) return OUT_OF_MEMORY;
    Block *block = create_block(place, round_up(size, place == MANAGED ? HUGE_PAGE : 32));
    if (!block) return OUT_OF_MEMORY;
    *out = block->address;
    return 0;
}

int aclrtMalloc(void **out, size_t size, int policy) {
    ENTER(CONTEXT);
    REQUIRE((unsigned)policy <= 7, INVALID_PARAM, "a policy that aclrtMalloc would silently ignore");
    return allocate(__func__, ON_DEVICE, out, size ? size + 32 : 0, policy, NULL);
}

int aclrtMallocHost(void **out, size_t size) {
    ENTER(CONTEXT);
    return allocate(__func__, PINNED, out, size, -1, NULL);
}

static int release(void *address, enum Place place) {
    Block *block = overlapping(address, 1);
    REQUIRE(block && block->address == address, INVALID_PARAM, "freeing what was not allocated");
    REQUIRE((block->place == MANAGED ? ON_DEVICE : block->place) == place, PARAM_INVALID,
            "the wrong way to release this memory");
    REQUIRE(!has_pending_work(block), PARAM_INVALID, "releasing memory that has work queued on it");
    REQUIRE(!block->shared, PARAM_INVALID, "freeing memory whose key is open");
    destroy_block(block);
    return 0;
}

int aclrtFree(void *address) {
    ENTER(CONTEXT);
    return release(address, ON_DEVICE);
}

int aclrtFreeHost(void *address) {
    ENTER(CONTEXT);
    return release(address, PINNED);
}

int aclrtGetMemInfo(int attribute, size_t *free_bytes, size_t *total) {
    ENTER(CONTEXT);
    *total = ODD ? (size_t)&refusal : attribute == 1 ? CAPACITY : 0;
    *free_bytes = attribute == 1 ? CAPACITY - used[current->device] : 0;
    return 0;
}

static int check_side(const void *address, size_t size, int is_device, int with_host) {
    Block *block = overlapping(address, 1);
    REQUIRE(address, INVALID_PARAM, "a null address");
    if (!is_device) {
        REQUIRE(!on_device(block) || block->place == MANAGED, PARAM_INVALID, "a host side on the device");
        return 0;
    }
    REQUIRE(on_device(block) && containing(address, size), PARAM_INVALID, "not within one device allocation");
    if (block->device == current->device) return 0;
    REQUIRE(block->place != IMPORTED || !with_host, PARAM_INVALID, "a host copy of another device's export");
    return 0;
}

static int check_copy(char *dst, size_t capacity, const char *src, size_t size, int kind) {
    REQUIRE((unsigned)kind <= 3, INVALID_PARAM, "a copy that does not name its direction");
    REQUIRE(size <= capacity, PARAM_INVALID, "a copy larger than its destination");
    REQUIRE(dst + size <= src || src + size <= dst, PARAM_INVALID, "an overlapping copy");
    REQUIRE(!is_between_devices(dst, src) || (peer_enabled[0] && peer_enabled[1]), PARAM_INVALID,
            "a copy between devices, without peer access both ways");
    TRY(check_side(dst, size, kind & 1, kind != 3));
    return check_side(src, size, kind & 2, kind != 3);
}

/* Waits for no stream, and finds the devices by the addresses. */
int aclrtMemcpy(void *dst, size_t capacity, const void *src, size_t size, int kind) {
    ENTER(CONTEXT);
    REQUIRE(size, PARAM_INVALID, "an empty copy, which older releases may refuse");
    TRY(check_copy(dst, capacity, src, size, kind));
    if (ODD && kind == 3) return PARAM_INVALID;
    copy_runs(&(Task){COPY, dst, (char *)src, size});
    return 0;
}

int aclrtMemcpyAsync(void *dst, size_t capacity, const void *src, size_t size, int kind, void *handle) {
    ENTER(CONTEXT);
    OWN_STREAM(handle);
    REQUIRE(size, PARAM_INVALID, "an empty copy, which older releases may refuse");
    REQUIRE(kind, NOT_SUPPORTED, "an asynchronous copy from host to host");
    TRY(check_copy(dst, capacity, src, size, kind));
    REQUIRE(is_between_devices(dst, src) || !(is_elsewhere(dst) || is_elsewhere(src)), PARAM_INVALID,
            "a queued copy that has no side on its stream's device");
    REQUIRE(((size_t)dst | (size_t)src) % 64 == 0, UNALIGNED, "an unaligned asynchronous copy");
    REQUIRE(containing(dst, size) && containing(src, size), PARAM_INVALID, "a pageable asynchronous copy");
    submit(stream, (Task){COPY, dst, (char *)src, size});
    return 0;
}

/* Waits for no stream, and finds the device by the address. */
int aclrtMemset(void *address, size_t capacity, int32_t value, size_t size) {
    ENTER(CONTEXT);
    REQUIRE(size && size <= capacity, PARAM_INVALID, "a fill that is empty or larger than its target");
    TRY(check_side(address, size, 1, 0));
    memset(bytes_at(address), value, size);
    return 0;
}

int aclrtMemsetAsync(void *address, size_t capacity, int32_t value, size_t size, void *handle) {
    ENTER(CONTEXT);
    OWN_STREAM(handle);
    REQUIRE(size && size <= capacity, PARAM_INVALID, "a fill that is empty or larger than its target");
    Block *block = containing(address, size);
    REQUIRE(block && block->place != REGISTERED, PARAM_INVALID, "a fill outside the runtime's own memory");
    REQUIRE(!is_elsewhere(address), PARAM_INVALID, "a queued fill of another device's memory");
    TRY(check_side(address, size, on_device(block), 0));
    /* As in the runtime, a fill of host memory ignores its stream. */
    if (on_device(block)) submit(stream, (Task){FILL, address, NULL, size, value & 0xFF});
    else memset(address, value, size);
    return 0;
}

#if !OLD
static int allocate_placed(const char *call, void **out, size_t size, int policy, Config *config) {
    int placement = policy & ~0xFF;
    REQUIRE((policy & 0xFF) <= 7 && (!placement || placement == 0x100 || placement == 0x1000), PARAM_INVALID,
            "an unknown policy");
    return allocate(call, ON_DEVICE, out, size, policy, config);
}

int aclrtMallocWithCfg(void **out, size_t size, int policy, Config *config) {
    ENTER(CONTEXT);
    return allocate_placed(__func__, out, size, policy, config);
}

int aclrtMallocForTaskScheduler(void **out, size_t size, int policy, Config *config) {
    ENTER(CONTEXT);
    return allocate_placed(__func__, out, size, policy, config);
}

int aclrtMallocHostWithCfg(void **out, uint64_t size, Config *config) {
    ENTER(CONTEXT);
    return allocate(__func__, PINNED, out, size, -1, config);
}

int aclrtMemAllocManaged(void **out, uint64_t size, uint32_t flag) {
    ENTER(CONTEXT);
    REQUIRE(flag == 1, INVALID_PARAM, "the managed flag must be 1");
    return allocate(__func__, ODD ? ON_DEVICE : MANAGED, out, size, -1, NULL);
}

int aclrtPointerGetAttributes(const void *address, PointerAttributes *out) {
    ENTER(RUNTIME);
    REQUIRE(address && out, INVALID_PARAM, "a null pointer query");
    Block *block = overlapping(address, 1);
    int type = !block ? (ODD ? 0 : 2) : block->place == MANAGED ? 3 : on_device(block);
    *out = (PointerAttributes){on_device(block) ? block->device : 0, type, PAGE};
    return 0;
}

int aclrtMemGetAddressRange(void *address, void **base, size_t *size) {
    ENTER(CONTEXT);
    Block *block = overlapping(address, 1);
    if (ODD) return 0;
    if (!block || block->place == REGISTERED) return fail(PARAM_INVALID, "an address without a range");
    *base = block->address;
    *size = block->size;
    return 0;
}

int aclrtHostRegisterV2(void *address, uint64_t size, uint32_t flags) {
    ENTER(CONTEXT);
    if (ODD) return NOT_SUPPORTED;
    REQUIRE(size && (size_t)address % PAGE == 0, PARAM_INVALID, "a registration that is empty or unaligned");
    REQUIRE(flags && !(flags & ~0x10000002u), PARAM_INVALID, "reserved registration flags");
    if (overlapping(address, size)) return ALREADY_REGISTERED;
    if (msync(address, size, MS_ASYNC)) return DRIVER_ERROR;
    insert((Block){address, address, size, REGISTERED, current->device});
    return 0;
}

int aclrtHostUnregister(void *address) {
    ENTER(CONTEXT);
    Block *block = overlapping(address, 1);
    REQUIRE(block, NOT_REGISTERED, "unregistering what is not registered");
    REQUIRE(!msync(address, block->size, MS_ASYNC), DRIVER_ERROR, "memory was unmapped while registered");
    return release(address, REGISTERED);
}
#endif
