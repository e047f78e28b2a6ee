/* Allocations, external memory, virtual memory, residency and imported host pointers. */

#define SMALL_PAGE ((size_t)64 << 10)
#define LARGE_PAGE (2 * MIB)
#define POISON 0xCD

typedef struct {
    Object object;
    Device *device;
    char *bytes;
    size_t size;
    bool mapped;
} Page;

typedef struct {
    Object object;
    char *address;
    size_t size, charged;
    ze_memory_type_t kind;
    Device *device;
    Page *page;
    int file, exported;
    unsigned resident_on;
} Range;

/* Trees of disjoint ranges. `memory` has allocations and mappings. */
static void *memory, *reservations, *imports;
static bool misalign_next;

static int compare(const void *left, const void *right) {
    const Range *a = left, *b = right;
    return a->address + a->size <= b->address ? -1 : b->address + b->size <= a->address;
}

static Range *find(void **tree, const void *address, size_t size) {
    Range **found = tfind(&(Range){.address = (char *)address, .size = size}, tree, compare);
    return found ? *found : NULL;
}

static bool holds(Range *range, const void *address, size_t size) {
    return range && range->address <= (char *)address && (char *)address + size <= range->address + range->size;
}

static Range *add_range(void **tree, Type type, void *parent, void *address, size_t size) {
    Range *range = create(type, sizeof *range, parent);
    range->address = address;
    range->size = size;
    range->file = range->exported = -1;
    tsearch(range, tree, compare);
    return range;
}

static ze_result_t remove_range(void **tree, Range *range) {
    tdelete(range, tree, compare);
    return destroy(range);
}

static bool is_allocated(const void *address) { return find(&memory, address, 1); }

static bool accessible(List *list, const void *address, size_t size, bool may_be_pageable) {
    Range *range = find(&memory, address, 1);
    if (!range)
        return address && BYTES(address) == address && !find(&memory, address, size) &&
               (may_be_pageable || holds(find(&imports, address, 1), address, size));
    /* Memory of another context is no better than pageable. */
    if (range->object.parent != list->object.parent) return may_be_pageable && range->kind == ZE_MEMORY_TYPE_HOST;
    if (range->device && range->device->fabric != list->device->fabric) return false;
    const char *end = (const char *)address + size;
    while (range && range->page && range->address + range->size < end)
        range = find(&memory, range->address + range->size, 1);
    return range && end <= range->address + range->size;
}

/* For a command under 4 GiB, Intel's kernels count in 32 bits from the word where the import or command starts. */
static bool kernel_can_address(const void *address, size_t size) {
    Range *import = find(&imports, address, 1);
    uintptr_t start = (uintptr_t)(holds(import, address, size) ? import->address : address);
    size_t offset = (uintptr_t)address - start / 4 * 4;
    return size >= 4 * GIB || offset + size <= 4 * GIB;
}

/* The copy engine gets 32 bits of the offset. Before release 26.01, the user's memory is pinned without its gaps. */
static bool suits_region(const void *address, size_t width, size_t pitch, size_t size) {
    Range *range = find(&memory, address, 1);
    if (range) return (size_t)((char *)address - range->address) <= UINT32_MAX;
    return pitch == width && kernel_can_address(address, size);
}

static void charge(Device *device, size_t size) {
    for (; device; device = device->parent)
        if ((device->used += size) > device->total) every_call_returns = ZE_RESULT_ERROR_DEVICE_LOST;
}

static size_t whole_pages(size_t size) { return (size + SMALL_PAGE - 1) & -SMALL_PAGE; }

static char *reserve(size_t size, size_t alignment) {
    char *start = mmap(NULL, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return NULL;
    size_t skip = -(uintptr_t)start % alignment;
    if (skip) munmap(start, skip);
    munmap(start + skip + size, alignment - skip);
    return start + skip;
}

/* Intel's driver holds host memory to the limit of its first device, which may be the smallest. */
static size_t host_maximum(Context *context) {
    size_t least = SIZE_MAX;
    for (Device *device = devices; is_device(device); device++)
        if (device->driver == context->driver && device->maximum < least) least = device->maximum;
    return least;
}

static ze_result_t allocate(void *context, Device *device, ze_memory_type_t kind, const void *next, size_t size,
                            size_t alignment, void **address) {
    const ze_relaxed_allocation_limits_exp_desc_t *relaxed =
        extension(next, ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC);
    const ze_external_memory_export_desc_t *export = extension(next, ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC);
    const ze_external_memory_import_fd_t *import = extension(next, ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD);
    REQUIRE(size && !(alignment & (alignment - 1)) && alignment <= SMALL_PAGE);
    REQUIRE(!relaxed || (relaxed == next && relaxed->flags == ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE));
    REQUIRE(!export || (export->flags == ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF && kind != ZE_MEMORY_TYPE_SHARED));
    REQUIRE(!import || import->flags == ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF);
    int file = -1;
    if (import) {
        struct stat status;
        if (fstat(import->fd, &status) || !S_ISREG(status.st_mode)) return ZE_RESULT_ERROR_INVALID_ARGUMENT;
        file = import->fd;
        size = status.st_size;
    } else if (size > (device ? device->maximum : host_maximum(context)) && !relaxed) {
        return ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
    } else if (export && ((file = memfd_create("dma-buf", MFD_CLOEXEC)) < 0 || ftruncate(file, size))) {
        return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    }

    size_t skew = misalign_next ? 8 : 0, length = whole_pages(size + skew);
    misalign_next = false;
    char *bytes = reserve(length, SMALL_PAGE);
    int sharing = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    if (!bytes || mmap(bytes, length, PROT_READ | PROT_WRITE, sharing | MAP_FIXED, file, 0) == MAP_FAILED)
        return device ? ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY : ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    if (!import) memset(bytes + skew, POISON, size < SMALL_PAGE ? size : SMALL_PAGE);
#ifndef OLD_LOADER
    /* Current drivers close the descriptors that pass through them. Old ones leave that to the caller. */
    if (import) close(file);
#endif

    *address = bytes + skew + (kind == ZE_MEMORY_TYPE_DEVICE ? DEVICE_TAG : 0);
    Range *range = add_range(&memory, ALLOCATION, context, *address, size);
    range->kind = kind;
    range->device = device;
    range->file = import ? -1 : file;
    charge(device, range->charged = import ? 0 : size);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemAllocHost(ze_context_handle_t context, const ze_host_mem_alloc_desc_t *desc, size_t size,
                           size_t alignment, void **address) {
    ENTER();
    REQUIRE(is(context, CONTEXT) && DESCRIBED(desc, HOST_MEM_ALLOC_DESC) && !desc->flags);
    return allocate(context, NULL, ZE_MEMORY_TYPE_HOST, desc->pNext, size, alignment, address);
}

ze_result_t zeMemAllocDevice(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc, size_t size,
                             size_t alignment, ze_device_handle_t device, void **address) {
    ENTER();
    REQUIRE(in_context(context, device) && DESCRIBED(desc, DEVICE_MEM_ALLOC_DESC) && !desc->flags && !desc->ordinal);
    return allocate(context, (Device *)device, ZE_MEMORY_TYPE_DEVICE, desc->pNext, size, alignment, address);
}

ze_result_t zeMemAllocShared(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc,
                             const ze_host_mem_alloc_desc_t *host, size_t size, size_t alignment,
                             ze_device_handle_t device, void **address) {
    ENTER();
    REQUIRE(in_context(context, device) && DESCRIBED(desc, DEVICE_MEM_ALLOC_DESC) && !desc->flags && !desc->ordinal);
    REQUIRE(DESCRIBED(host, HOST_MEM_ALLOC_DESC) && !host->flags);
    return allocate(context, (Device *)device, ZE_MEMORY_TYPE_SHARED, desc->pNext, size, alignment, address);
}

static Range *known(void *context, const void *address) {
    Range *range = find(&memory, address, 1);
    return range && range->object.parent == context ? range : NULL;
}

ze_result_t zeMemFree(ze_context_handle_t context, void *address) {
    ENTER();
    Range *range = known(context, address);
    REQUIRE(is(range, ALLOCATION) && range->address == address && !in_use(address, range->size));
    size_t skew = (uintptr_t)address % SMALL_PAGE;
    munmap(BYTES(address) - skew, whole_pages(range->size + skew));
    charge(range->device, -range->charged);
    if (range->file >= 0) close(range->file);
#ifndef OLD_LOADER
    REQUIRE(range->exported < 0 || close(range->exported) == 0);
#endif
    return remove_range(&memory, range);
}

ze_result_t zeMemGetAllocProperties(ze_context_handle_t context, const void *address,
                                    ze_memory_allocation_properties_t *properties, ze_device_handle_t *device) {
    ENTER();
    REQUIRE(is(context, CONTEXT) && DESCRIBED(properties, MEMORY_ALLOCATION_PROPERTIES));
    Range *range = known(context, address);
    properties->type = range ? range->kind : ZE_MEMORY_TYPE_UNKNOWN;
    properties->pageSize = SMALL_PAGE;
    if (range && device) *device = (void *)range->device;
    ze_external_memory_export_fd_t *export = extension(properties->pNext, ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD);
    if (export) {
        REQUIRE(range && range->file >= 0 && export->flags == ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF);
        export->fd = range->exported = dup(range->file);
    }
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemGetAddressRange(ze_context_handle_t context, const void *address, void **base, size_t *size) {
    ENTER();
    Range *range = known(context, address);
    if (!range) return ZE_RESULT_ERROR_ADDRESS_NOT_FOUND;
    *base = range->address;
    *size = range->size;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeContextMakeMemoryResident(ze_context_handle_t context, ze_device_handle_t handle, void *address,
                                        size_t size) {
    ENTER();
    Range *range = known(context, address);
    Device *device = (Device *)handle;
    REQUIRE(in_context(context, device) && holds(range, address, size));
    REQUIRE(!range->device || range->device->fabric == device->fabric);
    range->resident_on |= 1 << (device - devices);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeVirtualMemQueryPageSize(ze_context_handle_t context, ze_device_handle_t device, size_t size,
                                      size_t *page_size) {
    ENTER();
    REQUIRE(in_context(context, device) && size);
    if (!((Device *)device)->driver->full_featured) return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    *page_size = size < LARGE_PAGE ? SMALL_PAGE : LARGE_PAGE;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeVirtualMemReserve(ze_context_handle_t context, const void *hint, size_t size, void **address) {
    ENTER();
    REQUIRE(is(context, CONTEXT) && size && size % LARGE_PAGE == 0);
    char *bytes = reserve(size, LARGE_PAGE);
    if (!bytes) return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    add_range(&reservations, RESERVATION, context, *address = bytes + DEVICE_TAG, size);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeVirtualMemFree(ze_context_handle_t context, const void *address, size_t size) {
    ENTER();
    Range *range = find(&reservations, address, 1);
    REQUIRE(range && range->address == address && range->size == size && !find(&memory, address, size));
    munmap(BYTES(address), size);
    return remove_range(&reservations, range);
}

ze_result_t zePhysicalMemCreate(ze_context_handle_t context, ze_device_handle_t device, ze_physical_mem_desc_t *desc,
                                ze_physical_mem_handle_t *handle) {
    ENTER();
    REQUIRE(in_context(context, device) && DESCRIBED(desc, PHYSICAL_MEM_DESC));
    REQUIRE(desc->size && desc->size % LARGE_PAGE == 0);
    char *bytes = mmap(NULL, desc->size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (bytes == MAP_FAILED) return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    Page *page = create(PAGE, sizeof *page, context);
    page->bytes = memset(bytes, POISON, 4096);
    charge(page->device = (Device *)device, page->size = desc->size);
    *handle = (void *)page;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zePhysicalMemDestroy(ze_context_handle_t context, ze_physical_mem_handle_t handle) {
    ENTER();
    Page *page = (Page *)handle;
    REQUIRE(is(page, PAGE) && page->object.parent == (void *)context && !page->mapped);
    munmap(page->bytes, page->size);
    charge(page->device, -page->size);
    return destroy(page);
}

ze_result_t zeVirtualMemMap(ze_context_handle_t context, const void *address, size_t size,
                            ze_physical_mem_handle_t handle, size_t offset, ze_memory_access_attribute_t access) {
    ENTER();
    Page *page = (Page *)handle;
    REQUIRE(is(page, PAGE) && page->object.parent == (void *)context && !page->mapped && size == page->size);
    REQUIRE(!offset && access == ZE_MEMORY_ACCESS_ATTRIBUTE_READWRITE && (uintptr_t)address % LARGE_PAGE == 0);
    REQUIRE(holds(find(&reservations, address, 1), address, size) && !find(&memory, address, size));
    /* With an old size of 0, mremap makes a second view of shared pages. */
    if (mremap(page->bytes, 0, size, MREMAP_MAYMOVE | MREMAP_FIXED, BYTES(address)) == MAP_FAILED)
        return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    Range *range = add_range(&memory, MAPPING, context, (void *)address, size);
    range->kind = ZE_MEMORY_TYPE_DEVICE;
    range->device = page->device;
    range->page = page;
    page->mapped = true;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeVirtualMemUnmap(ze_context_handle_t context, const void *address, size_t size) {
    ENTER();
    Range *range = known(context, address);
    REQUIRE(is(range, MAPPING) && range->address == address && range->size == size && !in_use(address, size));
    mmap(BYTES(address), size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    range->page->mapped = false;
    return remove_range(&memory, range);
}

ze_result_t zeVirtualMemGetAccessAttribute(ze_context_handle_t context, const void *address, size_t size,
                                           ze_memory_access_attribute_t *access, size_t *same_for) {
    ENTER();
    REQUIRE(is(context, CONTEXT) && size && size % 4096 == 0);
    if (!holds(find(&reservations, address, 1), address, size)) return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    *access = ZE_MEMORY_ACCESS_ATTRIBUTE_READWRITE;
    *same_for = size;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t zexDriverImportExternalPointer(void *driver, void *address, size_t size) {
    ENTER();
    REQUIRE(driver == UNWRAPPED_DRIVER && address && size && !find(&memory, address, size));
    /* Like Intel's driver, we accept a repeated import and do not count it. */
    if (holds(find(&imports, address, 1), address, size)) return ZE_RESULT_SUCCESS;
    if (find(&imports, address, size)) return ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE;
    add_range(&imports, IMPORT, NULL, address, size);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t zexDriverReleaseImportedPointer(void *driver, void *address) {
    ENTER();
    Range *range = find(&imports, address, 1);
    REQUIRE(driver == UNWRAPPED_DRIVER && range && range->address == address && !in_use(address, range->size));
    return remove_range(&imports, range);
}

static ze_result_t zexDriverGetHostPointerBaseAddress(void *driver, void *address, void **base) {
    ENTER();
    REQUIRE(driver == UNWRAPPED_DRIVER);
    Range *range = find(&imports, address, 1);
    if (!range) return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    *base = range->address;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDriverGetExtensionFunctionAddress(ze_driver_handle_t driver, const char *name, void **address) {
    ENTER();
    REQUIRE(is_driver(driver));
#define OFFER(function) \
    if (((Driver *)driver)->full_featured && !strcmp(name, #function)) return *address = function, ZE_RESULT_SUCCESS
    OFFER(zexDriverImportExternalPointer);
    OFFER(zexDriverReleaseImportedPointer);
    OFFER(zexDriverGetHostPointerBaseAddress);
    return ZE_RESULT_ERROR_INVALID_ARGUMENT;
}

bool fake_is_resident(void *address, Device *device) {
    LOCK();
    return find(&memory, address, 1)->resident_on >> (device - devices) & 1;
}

void fake_misalign_next(void) { misalign_next = true; }
