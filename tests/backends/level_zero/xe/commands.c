/* The interpreter of Xe2 batches.
 *
 * - Each command is complete before the next begins, so flushes and barriers only make their final write.
 * - Commands that set up state, and the arithmetic on registers, are skipped.
 * - A kernel's code never runs. The append that it came from is done in C instead; see `Work`.
 */
#include "xe.h"

/* Bits `low` to `high` of one of a command's 32-bit words. */
typedef struct {
    int word, low, high;
} Field;

enum { MOST_WORDS = 64 };
typedef const uint32_t Command[MOST_WORDS];

static const Field CLIENT = {0, 29, 31}, EXTRA_WORDS = {0, 0, 7};
enum { STREAMER_CLIENT = 0, BLITTER_CLIENT = 2, PIPELINE_CLIENT = 3 };

static const Field STREAMER_OPCODE = {0, 23, 28};
enum {
    MI_BATCH_BUFFER_END = 0x0a,
    FIRST_LONG_OPCODE = 0x10,
    MI_SEMAPHORE_WAIT = 0x1c,
    MI_STORE_DATA_IMM = 0x20,
    MI_LOAD_REGISTER_IMM = 0x22,
    MI_STORE_REGISTER_MEM = 0x24,
    MI_FLUSH_DW = 0x26,
    MI_LOAD_REGISTER_MEM = 0x29,
    MI_LOAD_REGISTER_REG = 0x2a,
    MI_ATOMIC = 0x2f,
    MI_BATCH_BUFFER_START = 0x31,
};

static const Field BLITTER_OPCODE = {0, 22, 28};
enum { XY_FAST_COLOR_BLT = 0x44, MEM_COPY = 0x5a, MEM_SET = 0x5b };

static const Field PIPELINE_KIND = {0, 27, 28}, PIPELINE_OPCODE = {0, 16, 31}, WALKER_OPCODE = {0, 18, 31};
enum { SINGLE_WORD_KIND = 1, PIPE_CONTROL = 0x7a00, COMPUTE_WALKER = 0x1c82 };

/* What a command writes once it is complete. */
enum { WRITE_VALUE = 1, WRITE_TIME = 3 };

enum { GLOBAL_TIME = 0x358, GLOBAL_TIME_HIGH = 0x35c, CONTEXT_TIME = 0x3a8, CONTEXT_TIME_HIGH = 0x3ac };

static uint64_t get(Command command, Field field) {
    return command[field.word] >> field.low & ((2ull << (field.high - field.low)) - 1);
}

/* Sizes and pitches are stored less one. */
static uint64_t get_size(Command command, Field field) {
    return get(command, field) + 1;
}

static uint64_t qword(Command command, int word) {
    return command[word] | (uint64_t)command[word + 1] << 32;
}

/* The low bits of an aligned address hold flags. */
static uint64_t aligned(Command command, int word, uint64_t alignment) {
    return qword(command, word) & ~(alignment - 1);
}

static uint32_t load_dword(const Space *space, uint64_t address, const char *use) {
    return __atomic_load_n((uint32_t *)span_at(space, address, use).bytes, __ATOMIC_ACQUIRE);
}

static void store_dword(const Space *space, uint64_t address, uint32_t value) {
    __atomic_store_n((uint32_t *)span_at(space, address, "stored to").bytes, value, __ATOMIC_RELEASE);
}

void store_qword(const Space *space, uint64_t address, uint64_t value) {
    __atomic_store_n((uint64_t *)span_at(space, address, "stored to").bytes, value, __ATOMIC_RELEASE);
}

static void write_completion(const Space *space, int operation, uint64_t address, uint64_t value) {
    if (operation)
        store_qword(space, address, operation == WRITE_TIME ? clock_ticks() : value);
}

/* Each engine has the same registers, in a page of its own. */
static uint32_t *register_at(Streamer *streamer, uint32_t address) {
    uint32_t offset = address % REGISTER_BYTES;
    uint32_t *value = &streamer->registers[offset / sizeof *value];
    if (offset == GLOBAL_TIME || offset == CONTEXT_TIME)
        *value = clock_ticks();
    if (offset == GLOBAL_TIME_HIGH || offset == CONTEXT_TIME_HIGH)
        *value = clock_ticks() >> 32;
    return value;
}

/* The streamer's own commands */

static bool semaphore_is_open(Streamer *streamer, Command command) {
    const Field COMPARISON = {0, 12, 14}, POLLS_REGISTER = {0, 16, 16};
    enum { GREATER, AT_LEAST, LESS, AT_MOST, EQUAL, UNEQUAL, WANTED_WORD = 1, ADDRESS_WORD = 2 };
    uint32_t wanted = command[WANTED_WORD];
    uint32_t found = get(command, POLLS_REGISTER)
                         ? *register_at(streamer, command[ADDRESS_WORD])
                         : load_dword(streamer->space, aligned(command, ADDRESS_WORD, 4), "a semaphore");
    const bool outcomes[8] = {
        [GREATER] = (found > wanted), [AT_LEAST] = (found >= wanted), [LESS] = (found < wanted),
        [AT_MOST] = (found <= wanted), [EQUAL] = (found == wanted),   [UNEQUAL] = (found != wanted),
    };
    return outcomes[get(command, COMPARISON)];
}

static void jump(Streamer *streamer, Command command) {
    const Field PREDICATED = {0, 15, 15}, RETURNS = {0, 22, 22};
    enum { ADDRESS_WORD = 1 };
    if (get(command, PREDICATED))
        die("a predicated jump is not modelled");
    if (get(command, RETURNS)) {
        if (streamer->depth == MOST_NESTED_BATCHES)
            die("batches are nested too deeply");
        streamer->returns[streamer->depth++] = streamer->next_command;
    }
    streamer->next_command = aligned(command, ADDRESS_WORD, 4);
}

static void store_data(const Space *space, Command command) {
    const Field IS_QWORD = {0, 21, 21};
    enum { ADDRESS_WORD = 1, VALUE_WORD = 3 };
    if (get(command, IS_QWORD))
        store_qword(space, aligned(command, ADDRESS_WORD, 4), qword(command, VALUE_WORD));
    else
        store_dword(space, aligned(command, ADDRESS_WORD, 4), command[VALUE_WORD]);
}

static void run_atomic(const Space *space, Command command) {
    const Field OPERATION = {0, 8, 12}, IS_QWORD = {0, 13, 13};
    enum { MOVE = 4, INCREMENT, DECREMENT, ADD, ADDRESS_WORD = 1, LOW_WORD = 3, HIGH_WORD = 5 };
    uint64_t address = aligned(command, ADDRESS_WORD, 4);
    uint64_t operand = command[LOW_WORD] | (uint64_t)command[HIGH_WORD] << 32;
    uint64_t old = load_dword(space, address, "an atomic");
    if (get(command, IS_QWORD))
        old |= (uint64_t)load_dword(space, address + 4, "an atomic") << 32;

    int operation = get(command, OPERATION);
    if (operation < MOVE || operation > ADD)
        die("atomic operation %d is not modelled", operation);
    const uint64_t results[] = {
        [MOVE] = operand, [INCREMENT] = old + 1, [DECREMENT] = old - 1, [ADD] = old + operand};
    if (get(command, IS_QWORD))
        store_qword(space, address, results[operation]);
    else
        store_dword(space, address, results[operation]);
}

static void flush_blitter(const Space *space, Command command) {
    const Field OPERATION = {0, 14, 15};
    enum { ADDRESS_WORD = 1, VALUE_WORD = 3 };
    uint64_t address = aligned(command, ADDRESS_WORD, 8);
    write_completion(space, get(command, OPERATION), address, qword(command, VALUE_WORD));
}

typedef enum { GOES_ON, STALLED, ENDED } Outcome;

static Outcome run_streamer_command(Streamer *streamer, Command command, uint32_t words) {
    enum { REGISTER_WORD = 1, OTHER_WORD = 2 };
    const Space *space = streamer->space;
    switch (get(command, STREAMER_OPCODE)) {
    case MI_BATCH_BUFFER_END:
        if (!streamer->depth)
            return ENDED;
        streamer->next_command = streamer->returns[--streamer->depth];
        break;
    case MI_BATCH_BUFFER_START:
        jump(streamer, command);
        break;
    case MI_SEMAPHORE_WAIT:
        return semaphore_is_open(streamer, command) ? GOES_ON : STALLED;
    case MI_STORE_DATA_IMM:
        store_data(space, command);
        break;
    case MI_ATOMIC:
        run_atomic(space, command);
        break;
    case MI_FLUSH_DW:
        flush_blitter(space, command);
        break;
    case MI_LOAD_REGISTER_IMM:
        for (uint32_t word = REGISTER_WORD; word + 1 < MIN(words, MOST_WORDS); word += 2)
            *register_at(streamer, command[word]) = command[word + 1];
        break;
    case MI_LOAD_REGISTER_MEM:
        *register_at(streamer, command[REGISTER_WORD]) =
            load_dword(space, aligned(command, OTHER_WORD, 4), "loaded from");
        break;
    case MI_LOAD_REGISTER_REG:
        *register_at(streamer, command[OTHER_WORD]) = *register_at(streamer, command[REGISTER_WORD]);
        break;
    case MI_STORE_REGISTER_MEM:
        store_dword(space, aligned(command, OTHER_WORD, 4), *register_at(streamer, command[REGISTER_WORD]));
        break;
    }
    return GOES_ON;
}

/* The copy engine's commands */

static const Field IS_MATRIX = {0, 17, 18}, WIDTH = {1, 0, 23}, HEIGHT = {2, 0, 17};

static uint64_t rows_of(Command command) {
    return get(command, IS_MATRIX) ? get_size(command, HEIGHT) : 1;
}

static void blit_copy(const Space *space, Command command) {
    const Field COUNTS_PAGES = {0, 19, 19}, SOURCE_PITCH = {3, 0, 17}, TARGET_PITCH = {4, 0, 17};
    enum { SOURCE_WORD = 5, TARGET_WORD = 7, BLIT_PAGE_BYTES = 256 };
    uint64_t width = get_size(command, WIDTH) * (get(command, COUNTS_PAGES) ? BLIT_PAGE_BYTES : 1);
    for (uint64_t row = 0; row < rows_of(command); row++) {
        uint64_t to = qword(command, TARGET_WORD) + row * get_size(command, TARGET_PITCH);
        uint64_t from = qword(command, SOURCE_WORD) + row * get_size(command, SOURCE_PITCH);
        copy_bytes(space, to, from, width);
    }
}

static void blit_byte(const Space *space, Command command) {
    const Field PITCH = {3, 0, 17}, BYTE = {6, 24, 31};
    enum { TARGET_WORD = 4 };
    uint8_t byte = get(command, BYTE);
    for (uint64_t row = 0; row < rows_of(command); row++) {
        uint64_t to = qword(command, TARGET_WORD) + row * get_size(command, PITCH);
        fill_bytes(space, to, &byte, sizeof byte, get_size(command, WIDTH));
    }
}

static void blit_colour(const Space *space, Command command) {
    const Field DEPTH = {0, 19, 21}, PITCH = {1, 0, 17};
    const Field LEFT = {2, 0, 15}, TOP = {2, 16, 31}, RIGHT = {3, 0, 15}, BOTTOM = {3, 16, 31};
    enum { TARGET_WORD = 4, COLOUR_WORD = 7 };
    const size_t PIXEL_BYTES[8] = {1, 2, 4, 8, 12, 16};
    size_t pixel = PIXEL_BYTES[get(command, DEPTH)];
    uint64_t left = qword(command, TARGET_WORD) + get(command, LEFT) * pixel;
    uint64_t width = (get(command, RIGHT) - get(command, LEFT)) * pixel;
    for (uint64_t row = get(command, TOP); row < get(command, BOTTOM); row++)
        fill_bytes(space, left + row * get_size(command, PITCH), &command[COLOUR_WORD], pixel, width);
}

static void run_blit(const Space *space, Command command) {
    counts.copies++;
    switch (get(command, BLITTER_OPCODE)) {
    case MEM_COPY:
        return blit_copy(space, command);
    case MEM_SET:
        return blit_byte(space, command);
    case XY_FAST_COLOR_BLT:
        return blit_colour(space, command);
    default:
        die("blit %#lx is not modelled", get(command, BLITTER_OPCODE));
    }
}

/* The compute engine's commands */

static void flush_pipeline(const Space *space, Command command) {
    const Field OPERATION = {1, 14, 15};
    enum { ADDRESS_WORD = 2, VALUE_WORD = 4 };
    uint64_t address = aligned(command, ADDRESS_WORD, 4);
    write_completion(space, get(command, OPERATION), address, qword(command, VALUE_WORD));
}

static void launch_kernel(const Space *space, Work *work, Command command) {
    const Field OPERATION = {27, 0, 1};
    enum { ADDRESS_WORD = 28, VALUE_WORD = 30, TIMES = 4 };
    if (!work || !work->stand_in) {
        counts.kernels_not_run++;
    } else if (!work->done) {
        work->done = true;
        counts.copies++;
        work->stand_in(work, space);
    }
    /* A timed kernel writes its start and its end, by both the context's clock and the global one. */
    int operation = get(command, OPERATION);
    for (int i = 0; i < (operation == WRITE_TIME ? TIMES : 1); i++) {
        uint64_t address = qword(command, ADDRESS_WORD) + i * sizeof(uint64_t);
        write_completion(space, operation, address, qword(command, VALUE_WORD));
    }
}

/* Fetching */

static uint32_t words_in(Command command) {
    const Field FLUSH_EXTRA_WORDS = {0, 0, 5};
    enum { LEAST_WORDS = 2 };
    int client = get(command, CLIENT);
    if (client == STREAMER_CLIENT && get(command, STREAMER_OPCODE) < FIRST_LONG_OPCODE)
        return 1;
    if (client == PIPELINE_CLIENT && get(command, PIPELINE_KIND) == SINGLE_WORD_KIND)
        return 1;
    if (client == STREAMER_CLIENT && get(command, STREAMER_OPCODE) == MI_FLUSH_DW)
        return LEAST_WORDS + get(command, FLUSH_EXTRA_WORDS);
    return LEAST_WORDS + get(command, EXTRA_WORDS);
}

static Outcome run_command(Streamer *streamer) {
    const Space *space = streamer->space;
    uint64_t address = streamer->next_command;
    uint32_t command[MOST_WORDS] = {load_dword(space, address, "a command")};
    uint32_t words = words_in(command);
    for (uint32_t word = 1; word < MIN(words, MOST_WORDS); word++)
        command[word] = load_dword(space, address + word * sizeof *command, "a command");
    streamer->next_command += words * sizeof *command;

    if (*command)
        trace("command %08x %08x %08x %08x %08x", command[0], command[1], command[2], command[3], command[4]);

    Outcome outcome = GOES_ON;
    if (get(command, CLIENT) == STREAMER_CLIENT)
        outcome = run_streamer_command(streamer, command, words);
    else if (get(command, CLIENT) == BLITTER_CLIENT)
        run_blit(space, command);
    else if (get(command, PIPELINE_OPCODE) == PIPE_CONTROL)
        flush_pipeline(space, command);
    else if (get(command, WALKER_OPCODE) == COMPUTE_WALKER)
        launch_kernel(space, streamer->work, command);
    if (outcome == STALLED)
        streamer->next_command = address;
    return outcome;
}

bool run_batch(Streamer *streamer) {
    Outcome outcome = GOES_ON;
    while (outcome == GOES_ON)
        outcome = run_command(streamer);
    return outcome == ENDED;
}
