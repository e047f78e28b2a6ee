/* What a card says of itself. Each answer is written to zeroed memory, and its size is returned. */
#include "xe.h"

#include <time.h>

typedef struct {
    uint16_t device_id;
    uint16_t revision;
    uint16_t ip_minor;
    uint32_t slices;
    uint32_t cores;
    uint32_t page_bytes;
} Model;

static const Model ARC_B580 = {
    .device_id = 0xe20b, .ip_minor = 1, .slices = 5, .cores = 20, .page_bytes = 65536};
static const Model LUNAR_LAKE = {
    .device_id = 0x64a0, .revision = 4, .ip_minor = 4, .slices = 2, .cores = 8, .page_bytes = 4096};

enum { XE2_IP_MAJOR = 20, UNITS_PER_CORE = 8, THREADS_PER_UNIT = 8, L3_BANKS = 8, ADDRESS_BITS = 48 };
enum { HIGHEST_PRIORITY = 2, REVISION_SHIFT = 16 };
static const uint64_t SYSTEM_BYTES = 24ull << 30;

/* Keys of the firmware's table. */
enum {
    KEY_SLICES = 1,
    KEY_DUAL_SUBSLICES = 2,
    KEY_UNITS_PER_DUAL_SUBSLICE = 3,
    KEY_THREADS_PER_UNIT = 15,
    KEY_CONTEXT_SAVE_MIB = 62,
    KEY_SUBSLICES = 69,
    KEY_UNITS_PER_SUBSLICE = 71,
    KEY_LOCAL_MEMORY_KIB = 73,
};

static const Model *model(void) {
    return settings.integrated ? &LUNAR_LAKE : &ARC_B580;
}

static size_t describe_configuration(struct drm_xe_query_config *config) {
    config->num_params = DRM_XE_QUERY_CONFIG_MAX_EXEC_QUEUE_PRIORITY + 1;
    config->info[DRM_XE_QUERY_CONFIG_REV_AND_DEVICE_ID] =
        model()->revision << REVISION_SHIFT | model()->device_id;
    config->info[DRM_XE_QUERY_CONFIG_FLAGS] = settings.integrated ? 0 : DRM_XE_QUERY_CONFIG_FLAG_HAS_VRAM;
    config->info[DRM_XE_QUERY_CONFIG_MIN_ALIGNMENT] = model()->page_bytes;
    config->info[DRM_XE_QUERY_CONFIG_VA_BITS] = ADDRESS_BITS;
    config->info[DRM_XE_QUERY_CONFIG_MAX_EXEC_QUEUE_PRIORITY] = HIGHEST_PRIORITY;
    return sizeof *config + config->num_params * sizeof *config->info;
}

static size_t describe_tiles(struct drm_xe_query_gt_list *tiles) {
    tiles->num_gt = 1;
    tiles->gt_list[0] = (struct drm_xe_gt){
        .reference_clock = CLOCK_HERTZ,
        .near_mem_regions = settings.integrated ? SYSTEM_REGION : DEVICE_REGION,
        .far_mem_regions = settings.integrated ? 0 : SYSTEM_REGION,
        .ip_ver_major = XE2_IP_MAJOR,
        .ip_ver_minor = model()->ip_minor,
        .ip_ver_rev = model()->revision,
    };
    return sizeof *tiles + sizeof *tiles->gt_list;
}

static size_t describe_engines(struct drm_xe_query_engines *engines) {
    const int classes[] = {DRM_XE_ENGINE_CLASS_RENDER, DRM_XE_ENGINE_CLASS_COPY, DRM_XE_ENGINE_CLASS_COMPUTE};
    engines->num_engines = LENGTH(classes);
    for (size_t i = 0; i < LENGTH(classes); i++)
        engines->engines[i].instance.engine_class = classes[i];
    return sizeof *engines + LENGTH(classes) * sizeof *engines->engines;
}

static size_t describe_memory(int card, struct drm_xe_query_mem_regions *regions) {
    regions->num_mem_regions = settings.integrated ? 1 : 2;
    regions->mem_regions[0] = (struct drm_xe_mem_region){
        .mem_class = DRM_XE_MEM_REGION_CLASS_SYSMEM,
        .min_page_size = PAGE_BYTES,
        .total_size = settings.integrated ? settings.device_memory : SYSTEM_BYTES,
    };
    regions->mem_regions[1] = (struct drm_xe_mem_region){
        .mem_class = DRM_XE_MEM_REGION_CLASS_VRAM,
        .instance = 1,
        .min_page_size = model()->page_bytes,
        .total_size = settings.device_memory,
        .used = MIN(device_bytes(card), settings.device_memory),
        .cpu_visible_size = settings.device_memory,
    };
    return sizeof *regions + regions->num_mem_regions * sizeof *regions->mem_regions;
}

static size_t describe_topology(char *answer) {
    const struct {
        uint16_t type;
        uint32_t count;
    } parts[] = {
        {DRM_XE_TOPO_DSS_GEOMETRY, model()->cores},
        {DRM_XE_TOPO_DSS_COMPUTE, model()->cores},
        {DRM_XE_TOPO_L3_BANK, L3_BANKS},
        {DRM_XE_TOPO_SIMD16_EU_PER_DSS, UNITS_PER_CORE},
    };
    size_t size = 0;
    for (size_t i = 0; i < LENGTH(parts); i++) {
        struct drm_xe_query_topology_mask *part = (void *)(answer + size);
        uint64_t mask = (1ull << parts[i].count) - 1;
        part->type = parts[i].type;
        part->num_bytes = sizeof mask;
        memcpy(part->mask, &mask, sizeof mask);
        size += sizeof *part + sizeof mask;
    }
    return size;
}

static size_t describe_firmware(void *answer) {
    const struct {
        uint32_t key, length, value;
    } table[] = {
        {KEY_SLICES, 1, model()->slices},
        {KEY_DUAL_SUBSLICES, 1, model()->cores},
        {KEY_UNITS_PER_DUAL_SUBSLICE, 1, UNITS_PER_CORE},
        {KEY_THREADS_PER_UNIT, 1, THREADS_PER_UNIT},
        {KEY_CONTEXT_SAVE_MIB, 1, 64},
        {KEY_SUBSLICES, 1, model()->cores},
        {KEY_UNITS_PER_SUBSLICE, 1, UNITS_PER_CORE},
        {KEY_LOCAL_MEMORY_KIB, 1, 128},
    };
    memcpy(answer, table, sizeof table);
    return sizeof table;
}

static size_t read_clocks(struct drm_xe_query_engine_cycles *clocks) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_RAW, &now);
    clocks->width = 64;
    clocks->engine_cycles = clock_ticks();
    clocks->cpu_timestamp = now.tv_sec * 1000000000ull + now.tv_nsec;
    return sizeof *clocks;
}

static size_t describe(int card, uint32_t subject, void *answer) {
    switch (subject) {
    case DRM_XE_DEVICE_QUERY_CONFIG:
        return describe_configuration(answer);
    case DRM_XE_DEVICE_QUERY_GT_LIST:
        return describe_tiles(answer);
    case DRM_XE_DEVICE_QUERY_ENGINES:
        return describe_engines(answer);
    case DRM_XE_DEVICE_QUERY_MEM_REGIONS:
        return describe_memory(card, answer);
    case DRM_XE_DEVICE_QUERY_GT_TOPOLOGY:
        return describe_topology(answer);
    case DRM_XE_DEVICE_QUERY_HWCONFIG:
        return describe_firmware(answer);
    case DRM_XE_DEVICE_QUERY_ENGINE_CYCLES:
        return read_clocks(answer);
    default:
        return 0;
    }
}

int answer_query(int card, struct drm_xe_device_query *query) {
    void *answer = checked(calloc(1, PAGE_BYTES));
    size_t size = describe(card, query->query, answer);
    if (query->data)
        memcpy((void *)query->data, answer, MIN(size, query->size));
    free(answer);
    query->size = size;
    return size ? 0 : EINVAL;
}
