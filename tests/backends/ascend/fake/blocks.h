/* The table of memory. A device address is an inaccessible reservation, with its bytes kept elsewhere. */

enum Place { PINNED, REGISTERED, ON_DEVICE, MANAGED, IMPORTED };

#define CAPACITY ((size_t)16 << 30)
#define PAGE ((size_t)4096)
#define HUGE_PAGE ((size_t)2 << 20)

typedef struct {
    char *address, *bytes;
    size_t size;
    enum Place place;
    int device;
    char *mapping;
    size_t mapped;
    struct Shared *shared;
} Block;

static void *blocks;
static size_t used[DEVICES];

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

/* Blocks that overlap compare equal. */
static int compare_blocks(const void *left, const void *right) {
    const Block *a = left, *b = right;
    return a->address + a->size <= b->address ? -1 : b->address + b->size <= a->address;
}

static Block *overlapping(const void *address, size_t size) {
    Block key = {.address = (char *)address, .size = size};
    Block **found = tfind(&key, &blocks, compare_blocks);
    return found ? *found : NULL;
}

static Block *containing(const void *address, size_t size) {
    Block *block = overlapping(address, 1);
    return block && (char *)address + size <= block->address + block->size ? block : NULL;
}

static int on_device(const Block *block) { return block && block->place >= ON_DEVICE; }

static char *bytes_at(const void *address) {
    Block *block = overlapping(address, 1);
    return block ? block->bytes + ((char *)address - block->address) : (char *)address;
}

static int is_between_devices(const void *dst, const void *src) {
    Block *to = overlapping(dst, 1), *from = overlapping(src, 1);
    return on_device(to) && on_device(from) && to->device != from->device;
}

static int is_elsewhere(const void *address) {
    Block *block = overlapping(address, 1);
    return on_device(block) && block->device != current->device;
}

static char *reserve(size_t size, int protection) {
    char *mapping = mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return mapping == MAP_FAILED ? NULL : mapping;
}

static Block *insert(Block value) {
    Block *block = malloc(sizeof *block);
    *block = value;
    tsearch(block, &blocks, compare_blocks);
    live_memory++;
    return block;
}

/* Only huge pages start on one. Anything else gets the promised 64 bytes and no more, or not even that. */
static Block *create_block(enum Place place, size_t size) {
    int huge = place != PINNED && size > HUGE_PAGE / 2, hidden = place == ON_DEVICE || place == IMPORTED;
    size_t mapped = size + (huge ? HUGE_PAGE : 0) + PAGE;
    char *mapping = reserve(mapped, hidden ? PROT_NONE : PROT_READ | PROT_WRITE);
    if (!mapping) return NULL;
    char *address = ODD ? mapping + 32 : huge ? (char *)round_up((size_t)mapping, HUGE_PAGE) : mapping + 64;
    char *bytes = place == ON_DEVICE ? reserve(size, PROT_READ | PROT_WRITE) : address;
    if (place != IMPORTED) memset(bytes, 0xA5, size < 16 * PAGE ? size : 16 * PAGE);
    if (place == ON_DEVICE || place == MANAGED) used[current->device] += size;
    return insert((Block){address, bytes, size, place, current->device, mapping, mapped});
}

static void destroy_block(Block *block) {
    tdelete(block, &blocks, compare_blocks);
    if (block->place == ON_DEVICE) munmap(block->bytes, block->size);
    if (block->place == ON_DEVICE || block->place == MANAGED) used[block->device] -= block->size;
    if (block->mapping) munmap(block->mapping, block->mapped);
    free(block);
    live_memory--;
}
