// What Python is told of whole messages that lie in one slot: where their parts are, and a row for each image.
// Every member of these structures has 8 bytes, and ingestd/receive/table.py reads them in this order.

typedef struct {
    int64_t number;
    double time;
    int64_t offset, size;
    double fields[];
} Row;

// Row `first_row + channels * m + c` is that of channel c in the run's message m.
typedef struct {
    int64_t format, first, count, channels, first_row, outline_at, outline_bytes;
    int64_t is_irregular, chunk_headers_differ;
    const char *fault;  // why a CBOR message is malformed; the outline then has what came before the fault
    // Of sls headers: `frameNumber` in the first and the last message, and `progress` in the last two.
    int64_t first_counter, last_counter;
    double progress[2];
} Run;

typedef struct {
    int64_t packed_bytes;
    const uint8_t *slot;
    int64_t is_slots_last, begin, copied_end, has_commands;
    double arrived_at;
    int64_t messages, parts, runs, row_words;
} TableHead;

typedef struct Table {
    TableHead head;
    Buffer starts, ends, bounds, runs, rows, outlines;
    struct Table *next;
} Table;

static Table *new_table(const uint8_t *slot)
{
    Table *const table = allocate(sizeof *table);
    table->head.slot = slot;
    append(&table->bounds, bytes_at(&table->head.parts, sizeof(int64_t)));
    return table;
}

static inline void add_parts(Table *table, const int64_t *starts, const int64_t *ends, int64_t count)
{
    append(&table->starts, bytes_at(starts, (size_t)count * sizeof *starts));
    append(&table->ends, bytes_at(ends, (size_t)count * sizeof *ends));
    table->head.messages++;
    table->head.parts += count;
    append(&table->bounds, bytes_at(&table->head.parts, sizeof(int64_t)));
}

// Frees the table, and gives its head and arrays in one piece, which Python copies with a single call.
static TableHead *pack_table(Table *table)
{
    Buffer *const arrays[] = {&table->starts, &table->ends, &table->bounds,
                              &table->runs,   &table->rows, &table->outlines};
    size_t size = sizeof table->head;
    for (size_t i = 0; i < COUNT(arrays); i++)
        size += arrays[i]->size;
    table->head.packed_bytes = (int64_t)size;
    table->head.runs = (int64_t)(table->runs.size / sizeof(Run));
    table->head.row_words = (int64_t)(table->rows.size / sizeof(int64_t));
    Buffer packed = {must_have(malloc(size)), 0, size};
    append(&packed, bytes_at(&table->head, sizeof table->head));
    for (size_t i = 0; i < COUNT(arrays); i++) {
        append(&packed, content_of(arrays[i]));
        free(arrays[i]->data);
    }
    free(table);
    return (TableHead *)packed.data;
}
