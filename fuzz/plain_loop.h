// ZMTP's framing in its simplest form, over bytes that are all there. The reader must find the same messages.

#include <assert.h>

// A digest of messages: of each part's size and bytes, and of where each message ends.
typedef struct {
    uint64_t hash;
    int64_t messages, oversized;
} Found;

static uint64_t mixed(uint64_t hash, uint64_t value)
{
    return (hash ^ value) * 0x100000001b3 + 1;
}

// The fuzzer would spend its time on counting this loop's turns.
__attribute__((no_sanitize("undefined"))) static uint64_t with_part(uint64_t hash, const uint8_t *part, size_t size)
{
    for (size_t i = 0; i < size; i += i < 64 || size - i <= 64 ? 1 : 61)
        hash = (hash ^ part[i]) * 0x100000001b3 + 1;
    return mixed(hash, size);
}

static void count_message(Found *found, uint64_t hash)
{
    found->hash = mixed(found->hash, hash);
    found->messages++;
}

// The messages up to the first fault.
static Found plain_loop(const uint8_t *wire, size_t size, uint64_t limit)
{
    Found found = {0};
    uint64_t hash = 0, message_bytes = 0, parts = 0;
    bool is_skipped = false;
    for (size_t at = 0; at < size;) {
        const int flags = wire[at];
        const size_t start = at + (flags & LONG ? LONG_HEADER_BYTES : 2);
        uint64_t length = 0;
        if (start > size)
            break;
        while (++at < start)
            length = length << 8 | wire[at];
        if (flags < COMMAND && !is_skipped)
            found.oversized += is_skipped = length > limit - message_bytes || parts + (flags & MORE) >= MAX_PARTS;
        if (length > size - start)
            break;
        at += length;
        if (flags >= COMMAND) {
            if (flags & ~(COMMAND | LONG) || !length || length > MAX_COMMAND_BYTES || wire[start] >= length)
                break;
            continue;
        }
        hash = with_part(hash, wire + start, length);
        message_bytes += length;
        parts++;
        if (!(flags & MORE)) {
            if (!is_skipped)
                count_message(&found, hash);
            hash = message_bytes = parts = is_skipped = 0;
        }
    }
    return found;
}

// Adds a packed table's messages to what has been found.
static void count_table(Found *found, const TableHead *table)
{
    const int64_t *const starts = (const int64_t *)(table + 1), *const ends = starts + table->parts;
    const int64_t *const bounds = ends + table->parts;
    for (int64_t message = 0; message < table->messages; message++) {
        uint64_t hash = 0;
        for (int64_t part = bounds[message]; part < bounds[message + 1]; part++)
            hash = with_part(hash, table->slot + starts[part], (size_t)(ends[part] - starts[part]));
        count_message(found, hash);
    }
}

static void assert_same(Found found, Found expected)
{
    assert(found.messages == expected.messages && found.hash == expected.hash);
    assert(found.oversized == expected.oversized);
}
