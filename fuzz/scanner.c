// The scanner reads no byte outside the parts that it is given, and its rows point into those parts.
//
// Separators in the input mark messages and parts, so that a mutation can change a part's length.

#include "../core/core.c"

#include <assert.h>
#include <sanitizer/asan_interface.h>

#define MOST_PARTS 64
#define GAP_BYTES 32
#define STEP(key, position) {LITERAL(key), position}

enum { FIELD_COUNT = 5 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const Step steps[] = {STEP("monitor", -1), STEP("motors", -1), STEP("x", -1),      STEP("start_time", -1),
                          STEP("0", 0),        STEP("ndattr", -1), STEP("a", -1)};
    const Path paths[] = {{0, 0, 0, 1}, {0, 1, 0, 1}, {1, 0, 1, 2}, {2, 1, 3, 2}, {3, 1, 5, 2}, {4, 0, 0, 0}};
    const Bytes next_message = LITERAL("<message>"), next_part = LITERAL("<part>");

    // The parts lie apart, and AddressSanitizer reports a read between them.
    const int64_t slot_bytes = (int64_t)size + 2 * GAP_BYTES * (MOST_PARTS + 1);
    uint8_t *const slot = allocate((size_t)slot_bytes);
    ASAN_POISON_MEMORY_REGION(slot, (size_t)slot_bytes);
    int64_t starts[MOST_PARTS], ends[MOST_PARTS], bounds[MOST_PARTS + 1] = {0}, parts = 0, messages = 0;
    for (Bytes rest = bytes_at(data, size); rest.at && parts < MOST_PARTS; parts++) {
        const uint8_t *const message_end = memmem(rest.at, size_of(rest), next_message.at, size_of(next_message));
        const Bytes message = {rest.at, message_end ? message_end : rest.end};
        const uint8_t *const part_end = memmem(rest.at, size_of(message), next_part.at, size_of(next_part));
        const Bytes part = {rest.at, part_end ? part_end : message.end};
        starts[parts] = (parts ? ends[parts - 1] : 0) / GAP_BYTES * GAP_BYTES + 2 * GAP_BYTES;
        ends[parts] = starts[parts] + (int64_t)size_of(part);
        ASAN_UNPOISON_MEMORY_REGION(slot + starts[parts], size_of(part));
        memcpy(slot + starts[parts], part.at, size_of(part));
        if (!part_end)
            bounds[++messages] = parts + 1;
        rest.at = part_end ? part_end + size_of(next_part)
                           : message_end ? message_end + size_of(next_message) : NULL;
    }

    Scanner *const scanner = scanner_new(FIELD_COUNT, paths, COUNT(paths), steps);
    TableHead *const table = scanner_scan(scanner, slot, slot_bytes, starts, ends, parts, bounds, messages);
    const Run *const runs = (const Run *)((const int64_t *)(table + 1) + 2 * table->parts + table->messages + 1);
    const size_t row_count = (size_t)table->row_words * sizeof(int64_t) / row_bytes(scanner);
    for (const Run *run = runs; run < runs + table->runs; run++) {
        assert(run->first + run->count <= messages);
        assert(run->first_row + run->count * run->channels <= (int64_t)row_count);
        for (int64_t index = 0; index < run->count * run->channels; index++) {
            const Row *const row = row_at(scanner, (void *)(runs + table->runs), run->first_row + index);
            assert(!__asan_region_is_poisoned(slot + row->offset, (size_t)labs(row->size)));
        }
    }
    table_free(table);
    scanner_free(scanner);
    free(slot);
    return 0;
}
