/* A stand-in for Linux's `xe` driver and for the command streamers of an Xe2 GPU, preloaded into a process.
 *
 * Intel's user-space driver runs its real Linux path on it. There are no caches, and no GPU code runs.
 *
 *   nodes.c        the render nodes: open, mmap and ioctl
 *   queries.c      what a card says of itself
 *   buffers.c      buffer objects, and their export and import
 *   spaces.c       GPU address spaces
 *   queues.c       execution queues, and the choice of the batch that runs next
 *   commands.c     the interpreter of batches
 *   transfers.c    moving bytes through GPU addresses
 *   controls.c     settings, and what tests may read and change
 *   table.c        handles
 *   loader_shim.c  a second library, which says which list a batch is for and what its kernel would do
 *
 * One lock, `device_lock`, guards everything. The functions declared here expect it to be held, unless they
 * say otherwise. Those that serve an ioctl return 0 or an error number.
 */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The display's header needs newer kernel headers than the machine may have, and nothing here uses it. */
#define _DRM_MODE_H
#include <xe_drm.h>

#include "work.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { PAGE_BYTES = 4096, CLOCK_HERTZ = 19200000, SYSTEM_MEMORY = -1 };
enum { SYSTEM_REGION = 1 << 0, DEVICE_REGION = 1 << 1 };

/* controls.c */

typedef struct {
    bool integrated;
    int cards;
    uint64_t device_memory;
    uint64_t patience_ns;
    bool denied;
    bool trace;
    bool corrupt_peer_copies;
} Settings;

typedef struct {
    uint64_t copies;
    uint64_t kernels_not_run;
} Counts;

extern Settings settings;
extern Counts counts;
extern pthread_mutex_t device_lock;

bool is_held(const void *list);
void end_soft_holds(void);
uint64_t nanoseconds(void);
uint64_t clock_ticks(void);
void *checked(void *allocation);
__attribute__((format(printf, 1, 2))) void trace(const char *format, ...);
__attribute__((format(printf, 1, 2), noreturn)) void die(const char *format, ...);

/* table.c */

typedef struct {
    void **items;
    uint32_t capacity;
    uint32_t free_from;
} Table;

uint32_t table_add(Table *table, void *item);
void *table_get(const Table *table, uint32_t handle);
void *table_remove(Table *table, uint32_t handle);

/* nodes.c */

/* The system's mmap. It needs no lock. */
void *system_mmap(void *address, size_t size, int protection, int flags, int descriptor, off_t offset);

/* queries.c */

int answer_query(int card, struct drm_xe_device_query *query);

/* buffers.c */

typedef struct Buffer {
    int card;
    int home; /* the card whose memory this is, or SYSTEM_MEMORY */
    bool imported;
    int descriptor;
    ino_t inode;
    uint64_t size;
    char *bytes;
    int references;
    struct Buffer *previous, *next;
} Buffer;

extern Buffer *live_buffers;

void prepare_descriptors(void);
Buffer *find_buffer(int card, uint32_t handle);
Buffer *buffer_at_offset(int card, off_t *offset);
void release_buffer(Buffer *buffer);
bool is_on_peer(const Buffer *buffer);
uint64_t device_bytes(int card);
int create_buffer(int card, struct drm_xe_gem_create *request);
int close_buffer(int card, struct drm_gem_close *request);
int give_mmap_offset(int card, struct drm_xe_gem_mmap_offset *request);
int export_buffer(int card, struct drm_prime_handle *request);
int import_buffer(int card, struct drm_prime_handle *request);

/* spaces.c */

typedef struct {
    uint64_t address;
    uint64_t size;
    char *bytes;
    Buffer *buffer; /* null for the process's own pages */
} Binding;

struct Space {
    int card;
    Binding *bindings;
    size_t count;
    size_t capacity;
    int references;
};

/* The bytes from a GPU address to the end of its binding. */
typedef struct {
    char *bytes;
    uint64_t size;
    bool on_peer;
} Span;

Space *retain_space(uint32_t handle);
void release_space(Space *space);
const Binding *binding_at(const Space *space, uint64_t address, const char *use);
Span span_at(const Space *space, uint64_t address, const char *use);
uint64_t address_of_pointer(const Space *space, const void *pointer);
int create_space(int card, struct drm_xe_vm_create *request);
int destroy_space(struct drm_xe_vm_destroy *request);
int change_bindings(struct drm_xe_vm_bind *request);

/* transfers.c */

void copy_bytes(const Space *space, uint64_t to, uint64_t from, uint64_t size);
void fill_bytes(const Space *space, uint64_t to, const void *pattern, size_t width, uint64_t size);

/* commands.c */

enum { REGISTER_BYTES = 0x1000, MOST_NESTED_BATCHES = 3 };

/* What a queue needs in order to go on with a batch that has stalled. */
typedef struct {
    Space *space;
    Work *work;
    uint64_t next_command;
    uint64_t returns[MOST_NESTED_BATCHES];
    int depth;
    uint32_t registers[REGISTER_BYTES / sizeof(uint32_t)];
} Streamer;

/* Runs commands until the batch ends, and returns true, or until a semaphore stalls it. */
bool run_batch(Streamer *streamer);
void store_qword(const Space *space, uint64_t address, uint64_t value);

/* queues.c */

int create_queue(struct drm_xe_exec_queue_create *request);
int destroy_queue(struct drm_xe_exec_queue_destroy *request);
int submit_batch(struct drm_xe_exec *request);
int wait_for_fence(struct drm_xe_wait_user_fence *request);
void wake_runner(void);
void forget_batches(void);
