// However wire bytes are cut into reads, the reader stays inside its slots and finds what a plain loop finds.
//
// The input's first four bytes choose the size of reads, of slots and of the largest message, and how often the
// rest is repeated: the reader reads past a part's end only after some messages.

#include "../core/core.c"
#include "plain_loop.h"

static void take_tables(Reader *reader, Found *found)
{
    for (Table *table; (table = take_table(reader));) {
        TableHead *const packed = pack_table(table);
        count_table(found, packed);
        if (packed->is_slots_last)
            free((void *)packed->slot);
        table_free(packed);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size <= 4)
        return 0;
    Buffer wire = {0};
    for (size_t repeats = (size_t[]){1, 2, 12, 30000 / size + 1}[data[3] % 4]; repeats--;)
        append(&wire, (Bytes){data + 4, data + size});
    const int64_t read_bytes = MAX(((int64_t[]){1, 11, 700, 1 << 20})[data[0] % 4], (int64_t)wire.size / 300);
    Reader *const reader = allocate(sizeof *reader);
    reader->scanner = scanner_new(0, NULL, 0, NULL);
    reader->slot_bytes = (int64_t[]){256, 4 << 10, 64 << 10}[data[1] % 3];
    reader->max_message_bytes = (int64_t[]){100, 1024, 100000}[data[2] % 3];

    Found found = {0};
    for (int64_t at = 0; at < (int64_t)wire.size && !reader->fault;) {
        if (!read_limit(reader, data[1] & 128)) {
            assert(bytes_needed(reader) <= overflow_bytes(reader));
            const int64_t slot_bytes =
                bytes_needed(reader) > reader->slot_bytes ? overflow_bytes(reader) : reader->slot_bytes;
            const Buffer carried = leave_slot(reader);
            enter_slot(reader, (Slot){must_have(malloc((size_t)slot_bytes)), slot_bytes}, carried);
        }
        const int64_t room = read_limit(reader, data[1] & 128) - reader->filled;
        const int64_t count = MIN(MIN(room, read_bytes), (int64_t)wire.size - at);
        assert(count > 0);
        memcpy(reader->slot.bytes + reader->filled, wire.data + at, (size_t)count);
        frame_bytes(reader, count);
        take_tables(reader, &found);
        at += count;
    }
    found.oversized = reader->counts.oversized;
    assert_same(found, plain_loop(wire.data, wire.size, (uint64_t)reader->max_message_bytes));

    free(reader->slot.bytes);
    scanner_free(reader->scanner);
    free(reader);
    free(wire.data);
    return 0;
}
