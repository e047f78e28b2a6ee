/* The fake libcuda's memory. A device address is a hole in the host's address space; its bytes lie elsewhere. */

typedef enum { DEVICE = 1, PINNED = 2, MANAGED = 4, REGISTERED = 8, MAPPED = 16, RESERVED = 32 } Type;

typedef struct {
    char *bytes;
    size_t size;
    int device, descriptor, references;
    bool rdma;
} Page;

typedef struct {
    uint64_t base, size;
    Type type;
    char *bytes;
    int device;
    CUcontext context;
    Page *page;
    bool open_to[DEVICES], read_only;
    void *pool;
    uint64_t serial;
} Region;

static void *regions, *reservations;
static uint64_t used[DEVICES], last_serial = 1;

static int order(const void *left, const void *right) {
    const Region *a = left, *b = right;
    return a->base >= b->base ? a->base - b->base >= b->size : -(b->base - a->base >= a->size);
}

static Region *overlapping(void **tree, uint64_t base, uint64_t size) {
    Region **node = tfind(&(Region){base, size}, tree, order);
    return node ? *node : NULL;
}

static Region *region_at(uint64_t address) { return overlapping(&regions, address, 1); }

static void add(void **tree, Region *region) {
    region->serial = ++last_serial;
    tsearch(region, tree, order);
    live++;
}

static void drop(void **tree, Region *region) {
    tdelete(region, tree, order);
    free(region);
    live--;
}

static char *untouched(size_t size, int protection) {
    char *bytes = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return bytes == MAP_FAILED ? NULL : bytes;
}

static CUresult allocate(CUdeviceptr *address, size_t size, Type type) {
    int device = current->device;
    REQUIRE(size > 0);
    REFUSE_IF(size > DEVICE_BYTES - (type == DEVICE ? used[device] : 0), CUDA_ERROR_OUT_OF_MEMORY);
    char *bytes = untouched(size, PROT_READ | PROT_WRITE);
    REFUSE_IF(!bytes, CUDA_ERROR_OUT_OF_MEMORY);
    memset(bytes, 0xCD, size < 4096 ? size : 4096);
    *address = (uint64_t)(type == DEVICE ? untouched(size, PROT_NONE) : bytes);
    if (type == DEVICE) used[device] += size;
    add(&regions, NEW(Region, *address, size, type, bytes, device, current));
    return CUDA_SUCCESS;
}

static CUresult deallocate(uint64_t address, int types) {
    Region *region = region_at(address);
    REQUIRE(region && region->base == address && region->type & types);
    stall();
    if (region->type != REGISTERED) munmap(region->bytes, region->size);
    if (region->type == DEVICE) {
        munmap((void *)address, region->size);
        used[region->device] -= region->size;
    }
    drop(&regions, region);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    ENTER_CONTEXT;
    UNSAFE;
    return allocate(address, size, DEVICE);
}

/* Memory from CUDA's own pools belongs to no context. */
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
    ENTER_CONTEXT;
    UNSAFE;
    TRY(allocate(address, size, DEVICE));
    region_at(*address)->context = NULL;
    region_at(*address)->pool = &primary[current->device];
    return CUDA_SUCCESS;
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags) {
    ENTER_CONTEXT;
    UNSAFE;
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL && size <= DEVICE_BYTES - used[current->device]);
    return allocate(address, size, MANAGED);
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    ENTER_CONTEXT;
    UNSAFE;
    REQUIRE(flags & CU_MEMHOSTALLOC_PORTABLE);
    return allocate((CUdeviceptr *)address, size, PINNED);
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER_CONTEXT;
    UNSAFE;
    return deallocate(address, DEVICE | MANAGED);
}

CUresult cuMemFreeHost(void *address) {
    ENTER_CONTEXT;
    UNSAFE;
    return deallocate((uint64_t)address, PINNED);
}

/* Newer headers give this name to a later version of the call, but the library still exports the first. */
#undef cuMemAdvise
CUresult cuMemAdvise(CUdeviceptr address, size_t size, CUmem_advise advice, CUdevice device) {
    ENTER_CONTEXT;
    UNSAFE;
    Region *region = region_at(address);
    REQUIRE(region && region->type == MANAGED && advice == CU_MEM_ADVISE_SET_READ_MOSTLY);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    ENTER_CONTEXT;
    UNSAFE;
    *available = DEVICE_BYTES - used[current->device];
    *total = DEVICE_BYTES;
    return CUDA_SUCCESS;
}

static bool is_writable(uint64_t address) {
    FILE *maps = fopen("/proc/self/maps", "r");
    unsigned long start, end;
    char permissions[5];
    bool writable = false;
    while (fscanf(maps, "%lx-%lx %4s%*[^\n]", &start, &end, permissions) == 3)
        if (start <= address && address < end) writable = permissions[1] == 'w';
    fclose(maps);
    return writable;
}

CUresult cuMemHostRegister(void *bytes, size_t size, unsigned flags) {
    ENTER_CONTEXT;
    UNSAFE;
    uint64_t base = (uint64_t)bytes;
    bool read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY;
    REQUIRE(size > 0 && flags & CU_MEMHOSTREGISTER_PORTABLE);
    REFUSE_IF(overlapping(&regions, base, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    REFUSE_IF(!read_only && !is_writable(base), CUDA_ERROR_INVALID_VALUE);
    add(&regions, NEW(Region, base, size, REGISTERED, bytes, current->device, current, .read_only = read_only));
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *address) {
    ENTER_CONTEXT;
    UNSAFE;
    return deallocate((uint64_t)address, REGISTERED);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **answers, CUdeviceptr address) {
    ENTER;
    Region *found = region_at(address), region = found ? *found : (Region){.device = CU_DEVICE_INVALID};
    Region *range = region.type == MAPPED ? overlapping(&reservations, address, 1) : &region;
    unsigned type = region.type & (PINNED | REGISTERED) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    for (unsigned i = 0; i < count; i++) switch (names[i]) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)answers[i] = region.context; break;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)answers[i] = found ? type : 0; break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)answers[i] = region.type == MANAGED; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)answers[i] = region.device; break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)answers[i] = range->base; break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)answers[i] = range->size; break;
        case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: *(void **)answers[i] = region.pool; break;
        case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
            *(int *)answers[i] = region.page ? region.page->rdma : region.type == DEVICE;
            break;
        default: return violation(__func__, "an attribute that the fake lacks");
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
    ENTER;
    *size = PAGE_BYTES;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    ENTER;
    UNSAFE;
    REQUIRE(size > 0 && size % PAGE_BYTES == 0 && alignment <= PAGE_BYTES && !flags);
    char *hole = untouched(size + PAGE_BYTES, PROT_NONE);
    REFUSE_IF(!hole, CUDA_ERROR_OUT_OF_MEMORY);
    *address = ((uint64_t)hole + PAGE_BYTES - 1) & -PAGE_BYTES;
    add(&reservations, NEW(Region, *address, size, RESERVED, hole));
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    ENTER;
    UNSAFE;
    Region *range = overlapping(&reservations, address, 1);
    REQUIRE(range && range->base == address && range->size == size && !overlapping(&regions, address, size));
    munmap(range->bytes, size + PAGE_BYTES);
    drop(&reservations, range);
    return CUDA_SUCCESS;
}

/* A page that can be exported is a memory file, which really is shared with other processes. */
static CUresult create_page(CUmemGenericAllocationHandle *handle, size_t size, int device, int descriptor) {
    char *bytes = descriptor < 0 ? untouched(size, PROT_READ | PROT_WRITE)
                                 : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    REFUSE_IF(!bytes || bytes == MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    *handle = (uint64_t)NEW(Page, bytes, size, device, descriptor, 1);
    used[device] += size;
    live++;
    return CUDA_SUCCESS;
}

static void release_page(Page *page) {
    if (--page->references) return;
    munmap(page->bytes, page->size);
    if (page->descriptor >= 0) close(page->descriptor);
    used[page->device] -= page->size;
    live--;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    ENTER;
    UNSAFE;
    int device = properties->location.id, descriptor = -1;
    REQUIRE(size > 0 && size % PAGE_BYTES == 0 && !flags && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
    REQUIRE(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE && device >= 0 && device < DEVICES);
    REFUSE_IF(size > DEVICE_BYTES - used[device], CUDA_ERROR_OUT_OF_MEMORY);
    bool rdma = properties->allocFlags.gpuDirectRDMACapable;
    REFUSE_IF(rdma && missing_attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
              CUDA_ERROR_INVALID_DEVICE);
    if (properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
        descriptor = memfd_create("fake-cuda", MFD_CLOEXEC);
        REFUSE_IF(ftruncate(descriptor, size), CUDA_ERROR_OPERATING_SYSTEM);
    }
    TRY(create_page(handle, size, device, descriptor));
    ((Page *)*handle)->rdma = rdma;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER;
    UNSAFE;
    REQUIRE(((Page *)handle)->references > 0);
    release_page((Page *)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER;
    UNSAFE;
    Page *page = (Page *)handle;
    REQUIRE(page->references > 0 && page->descriptor >= 0 && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    *(int *)descriptor = dup(page->descriptor);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *descriptor,
                                        CUmemAllocationHandleType type) {
    ENTER_CONTEXT;
    UNSAFE;
    struct stat file;
    int theirs = (intptr_t)descriptor;
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    REFUSE_IF(fstat(theirs, &file) || !file.st_size, CUDA_ERROR_INVALID_VALUE);
    return create_page(handle, file.st_size, current->device, fcntl(theirs, F_DUPFD_CLOEXEC, 0));
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    ENTER;
    UNSAFE;
    Page *page = (Page *)handle;
    Region *range = overlapping(&reservations, address, 1);
    REQUIRE(range && address + size <= range->base + range->size && address % PAGE_BYTES == 0);
    REQUIRE(page->references > 0 && !offset && !flags && !overlapping(&regions, address, size));
    REFUSE_IF(size != page->size, CUDA_ERROR_NOT_SUPPORTED);
    page->references++;
    add(&regions, NEW(Region, address, size, MAPPED, page->bytes, page->device, NULL, page));
    return CUDA_SUCCESS;
}

static bool is_whole_mappings(uint64_t address, uint64_t size) {
    uint64_t end = address + size;
    for (Region *region; address < end; address += region->size)
        if (!(region = region_at(address)) || region->type != MAPPED || region->base != address) return false;
    return size && address == end;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    ENTER;
    UNSAFE;
    REQUIRE(is_whole_mappings(address, size));
    for (uint64_t at = address; rdma_broken && at < address + size; at += region_at(at)->size)
        REFUSE_IF(region_at(at)->page->rdma, CUDA_ERROR_UNKNOWN);
    for (uint64_t end = address + size; address < end; address += region_at(address)->size)
        for (size_t i = 0; i < count; i++)
            region_at(address)->open_to[access[i].location.id] = access[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    ENTER;
    UNSAFE;
    REQUIRE(is_whole_mappings(address, size));
    for (uint64_t end = address + size; address < end;) {
        Region *region = region_at(address);
        address += region->size;
        release_page(region->page);
        drop(&regions, region);
    }
    return CUDA_SUCCESS;
}
