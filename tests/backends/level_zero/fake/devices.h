/* Drivers, devices and contexts.
 *
 * The first driver has GPU 0 with two sub-devices, an NPU, GPU 1 (small, and a peer of GPU 0) and GPU 2
 * (nobody's peer). The second is an old one of Intel's. It has an integrated GPU, and no extensions, default
 * context, virtual memory or external memory.
 */

typedef struct {
    bool full_featured;
} Driver;

typedef struct Device {
    Driver *driver;
    struct Device *parent;
    ze_device_type_t type;
    int fabric;
    size_t total, maximum, used;
    bool hung;
} Device;

typedef struct {
    Object object;
    Driver *driver;
} Context;

static Driver drivers[] = {{true}, {false}};
static Device devices[] = {
    {&drivers[0], NULL, ZE_DEVICE_TYPE_GPU, 1, 16384 * MIB, 4096 * MIB - 8192},
    {&drivers[0], &devices[0], ZE_DEVICE_TYPE_GPU, 1, 8192 * MIB, 4096 * MIB - 8192},
    {&drivers[0], &devices[0], ZE_DEVICE_TYPE_GPU, 1, 8192 * MIB, 4096 * MIB - 8192},
    {&drivers[0], NULL, ZE_DEVICE_TYPE_VPU, 2, 256 * MIB, 64 * MIB},
    {&drivers[0], NULL, ZE_DEVICE_TYPE_GPU, 1, 256 * MIB, 64 * MIB},
    {&drivers[0], NULL, ZE_DEVICE_TYPE_GPU, 3, 256 * MIB, 64 * MIB},
    {&drivers[1], NULL, ZE_DEVICE_TYPE_GPU, 4, 256 * MIB, 64 * MIB},
};

/* The copy group comes first, so that a caller who assumes group 0 is found out. */
static const struct {
    ze_command_queue_group_property_flags_t flags;
    size_t longest_pattern;
} groups[] = {
    {ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY, 1},
    {ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY | ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE, 16},
};

/* As Alchemist's: a tick is not a whole number of nanoseconds, and the clock wraps in about an hour. */
#define TICKS_PER_SECOND 19200000
#define CLOCK_BITS 36

static double stopped_clock;

void fake_stop_clock(double seconds) { stopped_clock = seconds; }

/* Each device has a clock of its own, with noise above the valid bits. */
static uint64_t ticks_of(Device *device) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    double seconds = (stopped_clock ?: now.tv_sec + now.tv_nsec / 1e9) + 100 * (device - devices);
    return (uint64_t)(seconds * TICKS_PER_SECOND) % (1ul << CLOCK_BITS) | (uint64_t)now.tv_nsec << CLOCK_BITS;
}

static bool is_driver(const void *handle) { return handle == &drivers[0] || handle == &drivers[1]; }

static bool is_device(const void *handle) {
    return (Device *)handle >= devices && (Device *)handle < devices + COUNT(devices);
}

static bool in_context(const void *context, const void *device) {
    return is(context, CONTEXT) && is_device(device) && ((Device *)device)->driver == ((Context *)context)->driver;
}

static ze_result_t list_drivers(uint32_t *count, ze_driver_handle_t *handles) {
    for (uint32_t i = 0; i < offer(count, handles, COUNT(drivers)); i++) handles[i] = (void *)&drivers[i];
    return ZE_RESULT_SUCCESS;
}

static ze_result_t list_devices(Driver *driver, Device *parent, uint32_t *count, ze_device_handle_t *handles) {
    ze_device_handle_t found[COUNT(devices)];
    uint32_t total = 0;
    for (Device *device = devices; is_device(device); device++)
        if (device->driver == driver && device->parent == parent) found[total++] = (void *)device;
    for (uint32_t i = 0; i < offer(count, handles, total); i++) handles[i] = found[i];
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeInit(ze_init_flags_t flags) {
    ENTER();
    REQUIRE(flags == ZE_INIT_FLAG_GPU_ONLY);
    started_in = getpid();
    return ZE_RESULT_SUCCESS;
}

#ifndef OLD_LOADER
ze_result_t zeInitDrivers(uint32_t *count, ze_driver_handle_t *handles, ze_init_driver_type_desc_t *desc) {
    ENTER();
    REQUIRE(DESCRIBED(desc, INIT_DRIVER_TYPE_DESC) && desc->flags == ZE_INIT_DRIVER_TYPE_FLAG_GPU);
    started_in = getpid();
    return list_drivers(count, handles);
}
#endif

ze_result_t zeDriverGet(uint32_t *count, ze_driver_handle_t *handles) {
    ENTER();
    return list_drivers(count, handles);
}

ze_result_t zeDriverGetApiVersion(ze_driver_handle_t driver, ze_api_version_t *version) {
    ENTER();
    REQUIRE(is_driver(driver));
    *version = ((Driver *)driver)->full_featured ? ZE_API_VERSION_CURRENT : ZE_API_VERSION_1_3;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDriverGetProperties(ze_driver_handle_t driver, ze_driver_properties_t *properties) {
    ENTER();
    REQUIRE(is_driver(driver) && DESCRIBED(properties, DRIVER_PROPERTIES));
    properties->driverVersion = ((Driver *)driver)->full_featured ? 7 : 0x01030000 + 36014;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDriverGetExtensionProperties(ze_driver_handle_t driver, uint32_t *count,
                                           ze_driver_extension_properties_t *extensions) {
    ENTER();
    REQUIRE(is_driver(driver));
    if (offer(count, extensions, ((Driver *)driver)->full_featured))
        strcpy(extensions->name, ZE_DEVICE_USABLEMEM_SIZE_PROPERTIES_EXT_NAME);
    return ZE_RESULT_SUCCESS;
}

/* As the real loader does when there are several drivers, we hide the handle that extensions need. */
#define UNWRAPPED_DRIVER ((void *)&devices)

ze_result_t zelLoaderTranslateHandle(int type, void *handle, void **unwrapped) {
    ENTER();
    REQUIRE(type == 0 && handle == &drivers[0]);
    *unwrapped = UNWRAPPED_DRIVER;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGet(ze_driver_handle_t driver, uint32_t *count, ze_device_handle_t *handles) {
    ENTER();
    REQUIRE(is_driver(driver));
    return list_devices((Driver *)driver, NULL, count, handles);
}

ze_result_t zeDeviceGetSubDevices(ze_device_handle_t device, uint32_t *count, ze_device_handle_t *handles) {
    ENTER();
    REQUIRE(is_device(device));
    return list_devices(((Device *)device)->driver, (Device *)device, count, handles);
}

ze_result_t zeDeviceGetProperties(ze_device_handle_t handle, ze_device_properties_t *properties) {
    ENTER();
    bool in_ticks = DESCRIBED(properties, DEVICE_PROPERTIES_1_2);
    REQUIRE(is_device(handle) && (in_ticks || DESCRIBED(properties, DEVICE_PROPERTIES)));
    Device *device = (Device *)handle;
    properties->type = device->type;
    properties->vendorId = device->driver->full_featured ? 0 : 0x8086;
    properties->flags = (device->parent ? ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE : 0) |
                        (device->driver->full_featured ? 0 : ZE_DEVICE_PROPERTY_FLAG_INTEGRATED);
    properties->maxMemAllocSize = device->maximum;
    properties->timerResolution = in_ticks ? TICKS_PER_SECOND : 1000000000 / TICKS_PER_SECOND;
    properties->timestampValidBits = CLOCK_BITS;
    properties->kernelTimestampValidBits = 32;
    properties->uuid.id[0] = 1 + (device - devices);
    strcpy(properties->name, "Fake Level Zero GPU");
    ze_device_usablemem_size_ext_properties_t *usable =
        extension(properties->pNext, ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES);
    REQUIRE(!usable || device->driver->full_featured);
    if (usable) usable->currUsableMemSize = device->total - device->used;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetMemoryProperties(ze_device_handle_t device, uint32_t *count,
                                        ze_device_memory_properties_t *memories) {
    ENTER();
    REQUIRE(is_device(device));
    if (offer(count, memories, 1)) {
        REQUIRE(DESCRIBED(memories, DEVICE_MEMORY_PROPERTIES));
        memories->totalSize = ((Device *)device)->total;
    }
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetMemoryAccessProperties(ze_device_handle_t device,
                                              ze_device_memory_access_properties_t *access) {
    ENTER();
    REQUIRE(is_device(device) && DESCRIBED(access, DEVICE_MEMORY_ACCESS_PROPERTIES));
    access->hostAllocCapabilities = access->deviceAllocCapabilities =
        access->sharedSingleDeviceAllocCapabilities = ZE_MEMORY_ACCESS_CAP_FLAG_RW;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetExternalMemoryProperties(ze_device_handle_t device,
                                                ze_device_external_memory_properties_t *external) {
    ENTER();
    REQUIRE(is_device(device) && DESCRIBED(external, DEVICE_EXTERNAL_MEMORY_PROPERTIES));
    external->memoryAllocationImportTypes = external->memoryAllocationExportTypes =
        ((Device *)device)->driver->full_featured ? ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF : 0;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetCommandQueueGroupProperties(ze_device_handle_t device, uint32_t *count,
                                                   ze_command_queue_group_properties_t *properties) {
    ENTER();
    REQUIRE(is_device(device));
    for (uint32_t i = 0; i < offer(count, properties, COUNT(groups)); i++) {
        REQUIRE(DESCRIBED(&properties[i], COMMAND_QUEUE_GROUP_PROPERTIES));
        properties[i].flags = groups[i].flags;
        properties[i].maxMemoryFillPatternSize = groups[i].longest_pattern;
        properties[i].numQueues = 1;
    }
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceCanAccessPeer(ze_device_handle_t device, ze_device_handle_t peer, ze_bool_t *answer) {
    ENTER();
    REQUIRE(is_device(device) && is_device(peer));
    *answer = ((Device *)device)->fabric == ((Device *)peer)->fabric;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetStatus(ze_device_handle_t device) {
    ENTER();
    REQUIRE(is_device(device));
    return ((Device *)device)->hung ? ZE_RESULT_ERROR_DEVICE_LOST : ZE_RESULT_SUCCESS;
}

void fake_hang(Device *device, bool hung) { device->hung = hung; }

ze_result_t zeContextCreate(ze_driver_handle_t driver, const ze_context_desc_t *desc, ze_context_handle_t *handle) {
    ENTER();
    REQUIRE(is_driver(driver) && DESCRIBED(desc, CONTEXT_DESC) && !desc->flags);
    Context *context = create(CONTEXT, sizeof *context, NULL);
    context->driver = (Driver *)driver;
    *handle = (void *)context;
    return ZE_RESULT_SUCCESS;
}

static Context default_context = {{CONTEXT}, &drivers[0]};

#ifndef OLD_LOADER
ze_context_handle_t zeDriverGetDefaultContext(ze_driver_handle_t driver) {
    return driver == (void *)default_context.driver ? (void *)&default_context : NULL;
}
#endif

ze_result_t zeContextDestroy(ze_context_handle_t context) {
    ENTER();
    REQUIRE(context != (void *)&default_context);
    REQUIRE(is(context, CONTEXT) && !((Object *)context)->children);
    return destroy(context);
}
