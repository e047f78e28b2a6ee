/* GPU address spaces.
 *
 * - A space's bindings are sorted by address, and never overlap: a new one cuts away what it covers.
 * - A change takes effect at once, also for batches that are queued already.
 * - Using an address that is not bound is a page fault, which ends the process.
 */
#include "xe.h"

/* Commands hold addresses with their top bit extended. */
static const uint64_t ADDRESS_MASK = (1ull << 48) - 1;

static Table handles;

static uint64_t end_of(const Binding *binding) {
    return binding->address + binding->size;
}

static size_t first_ending_after(const Space *space, uint64_t address) {
    size_t low = 0;
    size_t high = space->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (end_of(&space->bindings[middle]) > address)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static const Binding *find_binding(const Space *space, uint64_t address) {
    size_t index = first_ending_after(space, address);
    return index < space->count && space->bindings[index].address <= address ? &space->bindings[index] : NULL;
}

const Binding *binding_at(const Space *space, uint64_t address, const char *use) {
    const Binding *binding = find_binding(space, address & ADDRESS_MASK);
    if (!binding)
        die("GPU page fault at %#lx, which is %s", address, use);
    return binding;
}

Span span_at(const Space *space, uint64_t address, const char *use) {
    const Binding *binding = binding_at(space, address, use);
    uint64_t offset = (address & ADDRESS_MASK) - binding->address;
    return (Span){
        .bytes = binding->bytes + offset,
        .size = binding->size - offset,
        .on_peer = binding->buffer && is_on_peer(binding->buffer),
    };
}

/* An application's pointer is a GPU address, or else lies in pages that the driver has bound elsewhere. */
uint64_t address_of_pointer(const Space *space, const void *pointer) {
    uint64_t address = (uint64_t)pointer;
    if (find_binding(space, address & ADDRESS_MASK))
        return address;
    uint64_t most_room = 0;
    for (const Binding *each = space->bindings; each < space->bindings + space->count; each++) {
        uint64_t offset = (uint64_t)pointer - (uint64_t)each->bytes;
        if (!each->buffer && offset < each->size && each->size - offset > most_room) {
            most_room = each->size - offset;
            address = each->address + offset;
        }
    }
    return address;
}

static void insert(Space *space, Binding binding) {
    if (space->count == space->capacity) {
        space->capacity = 2 * space->capacity + 64;
        space->bindings = checked(reallocarray(space->bindings, space->capacity, sizeof binding));
    }
    size_t index = first_ending_after(space, binding.address);
    memmove(&space->bindings[index + 1], &space->bindings[index], (space->count - index) * sizeof binding);
    space->bindings[index] = binding;
    space->count++;
    if (binding.buffer)
        binding.buffer->references++;
}

static Binding part_of(Binding whole, uint64_t start, uint64_t end) {
    return (Binding){start, end - start, whole.bytes + (start - whole.address), whole.buffer};
}

static void unbind(Space *space, uint64_t start, uint64_t end) {
    for (;;) {
        size_t index = first_ending_after(space, start);
        if (index == space->count || space->bindings[index].address >= end)
            return;
        Binding old = space->bindings[index];
        space->count--;
        memmove(&space->bindings[index], &space->bindings[index + 1], (space->count - index) * sizeof old);
        if (old.address < start)
            insert(space, part_of(old, old.address, start));
        if (end_of(&old) > end)
            insert(space, part_of(old, end, end_of(&old)));
        if (old.buffer)
            release_buffer(old.buffer);
    }
}

static int change_binding(Space *space, const struct drm_xe_vm_bind_op *change) {
    trace("card %d: operation %u on %#llx+%#llx, buffer %u", space->card, change->op, change->addr,
          change->range, change->obj);
    Binding binding = {.address = change->addr, .size = change->range};
    if (!binding.size || (binding.address | binding.size) % PAGE_BYTES)
        return EINVAL;
    if (change->flags & DRM_XE_VM_BIND_FLAG_DECOMPRESS)
        return EINVAL;

    switch (change->op) {
    case DRM_XE_VM_BIND_OP_MAP:
        binding.buffer = find_buffer(space->card, change->obj);
        if (!binding.buffer)
            return ENOENT;
        if (change->obj_offset + binding.size > binding.buffer->size)
            return EINVAL;
        binding.bytes = binding.buffer->bytes + change->obj_offset;
        break;
    case DRM_XE_VM_BIND_OP_MAP_USERPTR:
        binding.bytes = (char *)change->userptr;
        break;
    case DRM_XE_VM_BIND_OP_UNMAP:
        break;
    case DRM_XE_VM_BIND_OP_PREFETCH:
        return 0;
    default:
        return EINVAL;
    }
    unbind(space, binding.address, end_of(&binding));
    if (binding.bytes)
        insert(space, binding);
    return 0;
}

int change_bindings(struct drm_xe_vm_bind *request) {
    Space *space = table_get(&handles, request->vm_id);
    if (!space || request->num_binds != 1)
        return EINVAL;
    int error = change_binding(space, &request->bind);
    const struct drm_xe_sync *fences = (void *)request->syncs;
    for (uint32_t i = 0; i < request->num_syncs && !error; i++)
        if (fences[i].addr)
            __atomic_store_n((uint64_t *)fences[i].addr, fences[i].timeline_value, __ATOMIC_RELEASE);
    return error;
}

int create_space(int card, struct drm_xe_vm_create *request) {
    Space *space = checked(malloc(sizeof *space));
    *space = (Space){.card = card, .references = 1};
    request->vm_id = table_add(&handles, space);
    return 0;
}

Space *retain_space(uint32_t handle) {
    Space *space = table_get(&handles, handle);
    if (space)
        space->references++;
    return space;
}

void release_space(Space *space) {
    if (--space->references)
        return;
    unbind(space, 0, UINT64_MAX);
    free(space->bindings);
    free(space);
}

int destroy_space(struct drm_xe_vm_destroy *request) {
    Space *space = table_remove(&handles, request->vm_id);
    if (!space)
        return ENOENT;
    release_space(space);
    return 0;
}
