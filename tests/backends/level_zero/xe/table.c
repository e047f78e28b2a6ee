/* Handles: small numbers, from 1, that stand for objects. As in the kernel, the lowest free one is next. */
#include "xe.h"

uint32_t table_add(Table *table, void *item) {
    uint32_t index = table->free_from;
    while (index < table->capacity && table->items[index])
        index++;
    if (index == table->capacity) {
        table->capacity = 2 * index + 16;
        table->items = checked(reallocarray(table->items, table->capacity, sizeof item));
        memset(table->items + index, 0, (table->capacity - index) * sizeof item);
    }
    table->items[index] = item;
    table->free_from = index + 1;
    return index + 1;
}

void *table_get(const Table *table, uint32_t handle) {
    return handle && handle <= table->capacity ? table->items[handle - 1] : NULL;
}

void *table_remove(Table *table, uint32_t handle) {
    void *item = table_get(table, handle);
    if (item) {
        table->items[handle - 1] = NULL;
        table->free_from = MIN(table->free_from, handle - 1);
    }
    return item;
}
