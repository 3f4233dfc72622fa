// ZMTP's framing, without I/O: `read_limit` says how far into the slot the next bytes may go, and `frame_bytes`
// is told that they are there.
//
// Wire bytes lie back to back in a slot, and a message never spans two. While any message like the recent ones
// would still fit, bytes are read with no regard to where messages end. Nearer to the slot's end they are read
// only up to the next part header, so that a part's size is known before its slot is chosen. That keeps payloads
// from being moved.

#define MAX_PARTS 1024
#define MAX_COMMAND_BYTES 16384
#define LONG_HEADER_BYTES 9
// While its consumers keep up, a connection moves to a spare slot after this many bytes. It thus stays in memory
// that the CPU may still have cached. With a backlog, slots are filled to the end.
#define WARM_BYTES (32 << 20)
#define RECENT_MESSAGES 8

enum { MORE = 1, LONG = 2, COMMAND = 4 };

typedef struct {
    uint8_t *bytes;
    int64_t size;
} Slot;

// What a reader has met besides messages.
typedef struct {
    int64_t messages, oversized, pings, ping_bytes;
    uint8_t ping[24];  // the start of the last PING's data
} Counts;

typedef struct {
    Scanner *scanner;
    int64_t slot_bytes, max_message_bytes;
    Slot slot;  // larger than `slot_bytes` if it is ordinary memory for one large message
    // Offsets in the slot. `begin` is that of the unfinished message, `cursor` that of the next part header, and
    // `part_end` that of the end of the unfinished part, or 0. The host has copied what is before `copied_end`.
    int64_t begin, cursor, part_end, filled, copied_end;
    int64_t starts[MAX_PARTS], ends[MAX_PARTS], parts, message_bytes;
    bool part_has_more, has_commands, is_oversized;
    uint64_t bytes_to_skip;
    int64_t largest[2];  // among the last full group of RECENT_MESSAGES, and among those since
    Counts counts;
    const char *fault;
    Table *first, *last;
} Reader;

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static Table *open_table(Reader *reader)
{
    if (!reader->last || reader->last->head.is_slots_last) {
        Table *const table = new_table(reader->slot.bytes);
        table->head.begin = reader->begin;
        table->head.copied_end = reader->copied_end;
        table->head.arrived_at = seconds_now();
        *(reader->last ? &reader->last->next : &reader->first) = table;
        reader->last = table;
    }
    return reader->last;
}

static Table *take_table(Reader *reader)
{
    Table *const table = reader->first;
    if (table && !(reader->first = table->next))
        reader->last = NULL;
    return table;
}

static void end_message(Reader *reader)
{
    Table *const table = open_table(reader);
    const int64_t expected_begin = table->ends.size ? ((int64_t *)table->ends.data)[table->head.parts - 1]
                                                    : table->head.begin;
    table->head.has_commands |= reader->has_commands || reader->begin != expected_begin;
    add_message(table, reader->scanner, reader->starts, reader->ends, reader->parts);
    reader->largest[1] = MAX(reader->largest[1], reader->cursor - reader->begin);
    if (++reader->counts.messages % RECENT_MESSAGES == 0) {
        reader->largest[0] = reader->largest[1];
        reader->largest[1] = 0;
    }
}

static void note_command(Reader *reader, Bytes body)
{
    Counts *const counts = &reader->counts;
    if (!size_of(body) || *body.at >= size_of(body)) {
        reader->fault = "a command is shorter than its name";
    } else if (begins_with(body, LITERAL("\4PING"))) {
        counts->pings++;
        counts->ping_bytes = (int64_t)MIN(size_of(body) - 5, sizeof counts->ping);
        memcpy(counts->ping, body.at + 5, (size_t)counts->ping_bytes);
    }
    reader->has_commands = true;
}

// Steps over one part, or over what has come of a part that is skipped. Returns false if more bytes are needed.
static inline bool step(Reader *reader)
{
    const uint8_t *const header = reader->slot.bytes + reader->cursor;
    const int64_t unread = reader->filled - reader->cursor;
    if (reader->bytes_to_skip) {
        const uint64_t count = MIN(reader->bytes_to_skip, (uint64_t)unread);
        reader->cursor += (int64_t)count;
        return !(reader->bytes_to_skip -= count);
    }
    if (unread < 2 || (*header & LONG && unread < LONG_HEADER_BYTES))
        return false;
    const int flags = *header;
    const int64_t start = reader->cursor + (flags & LONG ? LONG_HEADER_BYTES : 2);
    uint64_t size = 0;
    for (const uint8_t *at = header + 1; at < reader->slot.bytes + start; at++)
        size = size << 8 | *at;

    if (flags >= COMMAND) {
        if (flags & ~(COMMAND | LONG) || size > MAX_COMMAND_BYTES) {
            reader->fault = flags & ~(COMMAND | LONG) ? "a part has unknown flags" : "a command is too long";
            return false;
        }
    } else if (reader->is_oversized || size > (uint64_t)(reader->max_message_bytes - reader->message_bytes) ||
               reader->parts + (flags & MORE) >= MAX_PARTS) {
        reader->counts.oversized += !reader->is_oversized;
        reader->is_oversized = flags & MORE;
        reader->parts = reader->message_bytes = 0;
        reader->bytes_to_skip = size;
        reader->cursor = start;
        return true;
    }
    const int64_t end = start + (int64_t)size;
    reader->part_has_more = flags & MORE;
    if (end > reader->filled) {
        reader->part_end = end;
        return false;
    }
    reader->cursor = end;
    if (flags >= COMMAND) {
        note_command(reader, bytes_at(reader->slot.bytes + start, size));
        return !reader->fault;
    }
    reader->starts[reader->parts] = start;
    reader->ends[reader->parts++] = end;
    reader->message_bytes += (int64_t)size;
    if (!(flags & MORE)) {
        end_message(reader);
        reader->parts = reader->message_bytes = 0;
    }
    return true;
}

// `count` further bytes are in the slot, up to `read_limit` at most.
static void frame_bytes(Reader *reader, int64_t count)
{
    reader->filled += count;
    for (bool goes_on = !reader->fault && reader->filled >= reader->part_end; goes_on;) {
        reader->part_end = 0;
        goes_on = step(reader);
        if (!reader->parts) {
            reader->begin = reader->cursor;
            reader->has_commands = false;
        }
    }
}

static bool is_mid_message(const Reader *reader)
{
    return reader->filled > reader->begin || reader->is_oversized || reader->bytes_to_skip;
}

static inline int64_t largest_recent(const Reader *reader)
{
    return MAX(reader->largest[0], reader->largest[1]);
}

// How much of the slot the unfinished message is known to need, from its `begin`.
static int64_t bytes_needed(const Reader *reader)
{
    return (reader->part_end ? reader->part_end : reader->cursor + LONG_HEADER_BYTES) - reader->begin;
}

// The size of the ordinary memory for a message that no slot can hold, with its headers and some commands.
static int64_t overflow_bytes(const Reader *reader)
{
    return MAX(reader->slot_bytes, reader->max_message_bytes + (MAX_PARTS + 1) * LONG_HEADER_BYTES + (1 << 20));
}

// Returns 0 if the unfinished message cannot or should not stay in this slot.
static int64_t read_limit(const Reader *reader, bool may_leave_early)
{
    const int64_t size = reader->slot.size, begin = reader->begin, needed = begin + bytes_needed(reader);
    const bool is_overflow = size > reader->slot_bytes;
    // Leave room for small parts that may follow a payload, or the payload would have to be moved for them.
    const int64_t trailer = MIN(64 << 10, reader->slot_bytes / 16);
    if (needed + (begin && reader->part_end && reader->part_has_more ? trailer : 0) > size)
        return 0;
    if (begin && (is_overflow || (may_leave_early && begin >= WARM_BYTES &&
                                  reader->filled - begin <= LONG_HEADER_BYTES)))
        return 0;
    int64_t limit = needed + (reader->part_end ? LONG_HEADER_BYTES : 0);
    limit += (int64_t)MIN(reader->bytes_to_skip, (uint64_t)size);
    if (!is_overflow && reader->counts.messages >= RECENT_MESSAGES)
        limit = MAX(limit, MIN(size - 2 * largest_recent(reader) - trailer, may_leave_early ? WARM_BYTES : size));
    return MIN(limit, size);
}

// Copies the unfinished message out, so that the slot can be used again while we wait for the next one.
static Buffer leave_slot(Reader *reader)
{
    Buffer carried = {0};
    const int64_t shift = reader->begin;
    if (reader->slot.bytes) {
        append(&carried, bytes_at(reader->slot.bytes + shift, (size_t)(reader->filled - shift)));
        open_table(reader)->head.is_slots_last = true;
    }
    for (int64_t part = 0; part < reader->parts; part++) {
        reader->starts[part] -= shift;
        reader->ends[part] -= shift;
    }
    reader->slot = (Slot){0};
    reader->begin = 0;
    reader->cursor -= shift;
    reader->part_end -= reader->part_end ? shift : 0;
    reader->copied_end = reader->filled -= shift;
    return carried;
}

// The slot has `slot_bytes` if that is enough, and else `overflow_bytes`.
static void enter_slot(Reader *reader, Slot slot, Buffer carried)
{
    reader->slot = slot;
    if (carried.size)
        memcpy(slot.bytes, carried.data, carried.size);
    free(carried.data);
}
