// Reads the headers of image messages, in every input format, into the rows of a table.
//
// Rows come in runs: consecutive images that differ only in their numbers, times, fields and pixels. What they
// have in common is given once, as their outline: a small JSON or CBOR map of the header's other values, copied
// as they were sent. ingestd/formats turns that into the series, channel, shape and encoding, or into the cause
// for which such frames are corrupt. An irregular message is a run of its own, so that the cause can be worded
// from its parts. Start and end messages are in no run if they are JSON, and in one without rows if CBOR.

#define MAX_CHANNELS 256
#define UNNUMBERED (-1)
#define CHUNK_HEADER_BYTES 12

#define KNOWN_KEYS(X)                                                                                          \
    X(htype) X(series) X(frame) X(shape) X(type) X(encoding) X(size) X(start_time) X(series_id)                \
    X(series_unique_id) X(image_id) X(data) X(user_data) X(dtype) X(endianness) X(compression) X(order)        \
    X(jsonversion) X(fileIndex) X(frameIndex) X(frameNumber) X(bitmode) X(completeImage) X(timestamp)          \
    X(progress) X(detType) X(detSpec3) X(debug) X(addJsonHeader) X(port)
#define AS_ENUM(name) KEY_##name,
#define AS_TEXT(name) LITERAL(#name),
enum { KNOWN_KEYS(AS_ENUM) KNOWN_KEY_COUNT };

typedef enum { NO_IMAGE, DECTRIS_V1, DECTRIS_V2, ARRAY, SLS_RECEIVER, SLS_SYNCHRONIZER } Format;

// One path at which a frame field may be: steps from the user's data, or from the top of the header.
typedef struct {
    int64_t field, is_in_header, first_step, step_count;
} Path;

typedef struct {
    int64_t field_count, path_count;
    const Path *paths;
    const Step *steps;
    int *path_keys;
    Keys keys;
    Value *values[4];  // Stream V1 has three JSON parts and an appendix
    Scratch scratch;
    // The message being read:
    const uint8_t *slot;
    const int64_t *starts, *ends;
    int64_t part_count, channels, counter;
    double progress;
    Row *rows;  // with room for MAX_CHANNELS
    Buffer outline;
    bool is_irregular;
    const char *fault;
} Scanner;

static inline Bytes part_of(const Scanner *scanner, int64_t index)
{
    if (index >= scanner->part_count)
        return (Bytes){scanner->slot, scanner->slot};
    return (Bytes){scanner->slot + scanner->starts[index], scanner->slot + scanner->ends[index]};
}

static bool read_part(Scanner *scanner, int64_t index, Value *values)
{
    return read_json_object(&scanner->keys, part_of(scanner, index), values, &scanner->scratch);
}

static inline size_t row_bytes(const Scanner *scanner)
{
    return sizeof(Row) + sizeof(double) * (size_t)scanner->field_count;
}

static inline Row *row_at(const Scanner *scanner, void *rows, int64_t index)
{
    return (Row *)((char *)rows + (size_t)index * row_bytes(scanner));
}

static Row *add_row(Scanner *scanner, Bytes payload)
{
    Row *const row = row_at(scanner, scanner->rows, scanner->channels++);
    *row = (Row){UNNUMBERED, NAN, payload.at - scanner->slot, (int64_t)size_of(payload)};
    return row;
}

// `headers` is how many of the scanner's sets of values make up the header. A later one outranks an earlier.
// If the members of the user's data have been noted as `user_members`, that spares a walk for each field.
static void read_fields(Scanner *scanner, Row *row, int headers, Value user_data, const Value *user_members)
{
    Bytes text;
    if (scanner->field_count && text_of(user_data, &scanner->scratch.document, &text))
        user_data = document_in(text);
    for (int64_t field = 0; field < scanner->field_count; field++)
        row->fields[field] = NAN;
    for (int64_t index = 0, last_found = -1; index < scanner->path_count; index++) {
        const Path *const path = scanner->paths + index;
        if (path->field == last_found)
            continue;
        Value value = path->is_in_header ? (Value){0} : user_data;
        for (int header = headers; path->is_in_header && header-- && value.form == ABSENT;)
            value = scanner->values[header][scanner->path_keys[index]];
        const bool is_noted = !path->is_in_header && user_members && path->step_count;
        if (is_noted)
            value = user_members[scanner->path_keys[index]];
        for (int64_t step = path->is_in_header || is_noted; step < path->step_count && value.form != ABSENT; step++)
            value = member_of(value, scanner->steps + path->first_step + step, &scanner->scratch);
        if (value.form != ABSENT)
            row->fields[last_found = path->field] = field_of(value, &scanner->scratch);
    }
}

// JSON outlines. Each member is followed by a comma, and `close_outline` mends the last one.

#define OUTLINE(scanner, text) append(&(scanner)->outline, LITERAL(text))

static void outline_member(Scanner *scanner, const Value *values, int key)
{
    if (values[key].form == ABSENT)
        return;
    OUTLINE(scanner, "\"");
    append(&scanner->outline, scanner->keys.names[key]);
    OUTLINE(scanner, "\":");
    append(&scanner->outline, values[key].bytes);
    OUTLINE(scanner, ",");
}

static void close_outline(Scanner *scanner, char bracket)
{
    Buffer *const outline = &scanner->outline;
    outline->size -= outline->size && outline->data[outline->size - 1] == ',';
    append_byte(outline, (uint8_t)bracket);
}

// A value that should be a frame number and is none goes into the outline.
static int64_t read_number(Scanner *scanner, const Value *values, int key)
{
    const int64_t number = whole_number_of(values[key], &scanner->scratch);
    if (number < 0)
        outline_member(scanner, values, key);
    return number;
}

static double read_seconds(Scanner *scanner, Value ticks, double frequency)
{
    const int64_t count = whole_number_of(ticks, &scanner->scratch);
    return count < 0 ? NAN : (double)count / frequency;
}

static void read_dectris_v1(Scanner *scanner)
{
    Value *const first = scanner->values[0], *const detail = scanner->values[1], *const timing = scanner->values[2];
    Row *const row = add_row(scanner, part_of(scanner, 2));
    OUTLINE(scanner, "{");
    outline_member(scanner, first, KEY_series);
    row->number = read_number(scanner, first, KEY_frame);
    scanner->is_irregular = !read_part(scanner, 1, detail) || scanner->part_count < 3;
    outline_member(scanner, detail, KEY_shape);
    outline_member(scanner, detail, KEY_type);
    outline_member(scanner, detail, KEY_encoding);
    // A size that is too small does no harm: the payload itself is checked as it is decoded.
    if (whole_number_of(detail[KEY_size], &scanner->scratch) - 12 > row->size) {
        outline_member(scanner, detail, KEY_size);
        scanner->is_irregular = true;
    }
    read_part(scanner, 3, timing);
    row->time = read_seconds(scanner, timing[KEY_start_time], 1e9);
    // Firmware whose times are not in nanoseconds ends its JSON with a newline.
    if (size_of(part_of(scanner, 3)) && part_of(scanner, 3).end[-1] == '\n')
        OUTLINE(scanner, "\"old_firmware\":true,");
    if (scanner->is_irregular)
        OUTLINE(scanner, "\"irregular\":true,");
    close_outline(scanner, '}');
    if (!scanner->field_count || scanner->part_count < 5)
        read_fields(scanner, row, 3, (Value){0}, NULL);
    else if (read_part(scanner, 4, scanner->values[3]))
        read_fields(scanner, row, 3, (Value){json_trimmed(part_of(scanner, 4)), JSON}, scanner->values[3]);
    else
        read_fields(scanner, row, 3, document_in(part_of(scanner, 4)), NULL);
}

static void read_array(Scanner *scanner)
{
    static const int COMMON[] = {KEY_htype,       KEY_shape,    KEY_dtype, KEY_type,
                                 KEY_endianness, KEY_compression, KEY_encoding, KEY_order};
    const Value *const values = scanner->values[0];
    int64_t filled = 0, payload = scanner->part_count;
    for (int64_t part = scanner->part_count - 1; part > 0; part--)
        if (size_of(part_of(scanner, part))) {
            filled++;
            payload = part;
        }
    Row *const row = add_row(scanner, part_of(scanner, payload));
    OUTLINE(scanner, "{");
    for (size_t i = 0; i < COUNT(COMMON); i++)
        outline_member(scanner, values, COMMON[i]);
    row->number = is_null(values[KEY_frame]) ? UNNUMBERED : read_number(scanner, values, KEY_frame);
    if ((scanner->is_irregular = filled != 1))
        OUTLINE(scanner, "\"irregular\":true,");
    close_outline(scanner, '}');
    read_fields(scanner, row, 1, (Value){0}, NULL);
}

// What slsReceiver's images and slsFrameSynchronizer's modules have in common. The pixels follow the header.
static void read_sls_header(Scanner *scanner, int64_t part)
{
    enum { JUNGFRAU = 3 };
    const Value *const values = scanner->values[0];
    Scratch *const scratch = &scanner->scratch;
    const int64_t counter = whole_number_of(values[KEY_frameNumber], scratch);
    if (!part) {
        scanner->counter = counter < 0 ? 0 : counter;
        scanner->progress = number_of(values[KEY_progress], scratch);
    }
    Row *const row = add_row(scanner, part_of(scanner, part + 1));
    row->time = read_seconds(scanner, values[KEY_timestamp], 1e7);
    if ((row->number = whole_number_of(values[KEY_frameIndex], scratch)) < 0)
        OUTLINE(scanner, "\"unnumbered\":true,");
    outline_member(scanner, values, KEY_shape);
    if (number_of(values[KEY_completeImage], scratch) == 0)
        OUTLINE(scanner, "\"damaged\":true,");
    // Before release 7 of slsDetectorPackage, the word with the gain bit was called `debug`.
    const int64_t word = whole_number_of(values[values[KEY_detSpec3].form ? KEY_detSpec3 : KEY_debug], scratch);
    if (word >= 0 && number_of(values[KEY_detType], scratch) == JUNGFRAU)
        append(&scanner->outline, word & 1 ? LITERAL("\"high_gain\":true,") : LITERAL("\"high_gain\":false,"));
    read_fields(scanner, row, 1, values[KEY_addJsonHeader], NULL);
}

static void read_sls_receiver(Scanner *scanner)
{
    OUTLINE(scanner, "{");
    outline_member(scanner, scanner->values[0], KEY_fileIndex);
    outline_member(scanner, scanner->values[0], KEY_bitmode);
    if (scanner->part_count < 2)
        OUTLINE(scanner, "\"no_pixels\":true,");
    read_sls_header(scanner, 0);
    close_outline(scanner, '}');
}

static void read_sls_synchronizer(Scanner *scanner)
{
    OUTLINE(scanner, "{\"modules\":[");
    for (int64_t part = 0; part < scanner->part_count && scanner->channels < MAX_CHANNELS; part += 2) {
        char size[32];
        if (part)
            read_part(scanner, part, scanner->values[0]);
        const int length = snprintf(size, sizeof size, "{\"size\":%zu,", size_of(part_of(scanner, part + 1)));
        append(&scanner->outline, (Bytes){(uint8_t *)size, (uint8_t *)size + length});
        outline_member(scanner, scanner->values[0], KEY_port);
        read_sls_header(scanner, part);
        close_outline(scanner, '}');
        OUTLINE(scanner, ",");
    }
    close_outline(scanner, ']');
    if (scanner->part_count > 2 * MAX_CHANNELS)
        OUTLINE(scanner, ",\"too_many\":true");
    OUTLINE(scanner, "}");
}

// The start of the exposure, from the rational number of Stream V2.
static double read_rational(Value value)
{
    Cbor cbor;
    Head list, head;
    double terms[2];
    int count = 0, depth = 0;
    if (!head_of(value, &cbor, &list) || (list.major == TAG && !cbor_untagged_head(&cbor, &list, &depth)))
        return NAN;
    while (list.major == LIST && cbor_has_more(&cbor, &list)) {
        if (count == 2 || !cbor_untagged_head(&cbor, &head, &depth) || head.major > NEGATIVE)
            return NAN;
        terms[count++] = cbor_number(head);
    }
    return count == 2 && terms[1] > 0 ? terms[0] / terms[1] : NAN;
}

// Steps over `data`, with a row for each of its channels, and copies it to the outline without its pixels.
static void read_channels(Scanner *scanner, Cbor *cbor, int depth)
{
    const Cbor before = *cbor;
    Head map;
    Bytes name;
    if (!cbor_untagged_head(cbor, &map, &depth) || map.major != MAP) {
        *cbor = before;
        cbor_item(cbor, depth);
        append_byte(&scanner->outline, MAP << 5);
        return;
    }
    cbor->outline = &scanner->outline;
    cbor->outlined_to = before.at;
    while (cbor_has_more(cbor, &map)) {
        cbor_key(cbor, &name, NULL);
        cbor->byte_string = (Bytes){cbor->at, cbor->at};
        cbor->is_in_pieces = false;
        cbor_item(cbor, depth + 1);
        if (scanner->channels < MAX_CHANNELS) {
            add_row(scanner, cbor->byte_string)->size = cbor_place(cbor, scanner->slot).size;
            scanner->is_irregular |= cbor->is_in_pieces;
        }
    }
    append(&scanner->outline, (Bytes){cbor->outlined_to, cbor->at});
    cbor->outline = NULL;
}

static void outline_cbor_key(Scanner *scanner, int key)
{
    append_byte(&scanner->outline, TEXT_STRING << 5 | (unsigned)size_of(scanner->keys.names[key]));
    append(&scanner->outline, scanner->keys.names[key]);
}

static void outline_cbor_member(Scanner *scanner, int key)
{
    const Value value = scanner->values[0][key];
    if (value.form == ABSENT)
        return;
    outline_cbor_key(scanner, key);
    // No value that is so long means anything, and it could be as large as the message.
    append(&scanner->outline, size_of(value.bytes) > 4096 ? LITERAL("\xf6") : value.bytes);
}

// A start message may hold 145 MB of mask and flat field, which a CBOR library would copy twice.
static void outline_whole_message(Scanner *scanner)
{
    Cbor cbor = cbor_at(part_of(scanner, 0));
    cbor.outline = &scanner->outline;
    cbor.outlined_to = cbor.at;
    cbor.origin = scanner->slot;
    scanner->outline.size = 0;
    cbor_item(&cbor, 0);
    append(cbor.outline, (Bytes){cbor.outlined_to, cbor.at});
    scanner->channels = 0;
    scanner->is_irregular = true;
}

static Format read_cbor(Scanner *scanner)
{
    static const char NO_MAP[] = "the CBOR message is not a map";
    Value *const values = scanner->values[0];
    Cbor cbor = cbor_at(part_of(scanner, 0));
    Head map;
    Bytes name = {0};
    int depth = 0;
    forget_values(&scanner->keys, values);
    append_byte(&scanner->outline, MAP << 5 | INDEFINITE);
    // A map behind a foreign tag is read all the same, so that a frame whose tag is damaged can be named.
    bool is_tagged = false;
    for (; cbor_untagged_head(&cbor, &map, &depth) && map.major == TAG && depth < MAX_DEPTH; depth++)
        is_tagged = true;
    if (!cbor.fault && map.major != MAP)
        cbor_fail(&cbor, NO_MAP);
    while (cbor_has_more(&cbor, &map)) {
        const int key = cbor_key(&cbor, &name, &scanner->scratch.key) ? find_key(&scanner->keys, name) : -1;
        const uint8_t *const begin = cbor.at;
        const size_t outline_bytes = scanner->outline.size;
        if (key >= 0 && values[key].form != ABSENT)
            cbor_fail(&cbor, "the CBOR message has a key twice");
        if (key == KEY_data) {
            outline_cbor_key(scanner, key);
            read_channels(scanner, &cbor, depth + 1);
        } else {
            cbor_item(&cbor, depth + 1);
        }
        if (cbor.fault)
            scanner->outline.size = outline_bytes;
        else if (key >= 0)
            values[key] = (Value){{begin, cbor.at}, CBOR};
    }
    if (is_tagged)
        cbor_fail(&cbor, NO_MAP);
    if (cbor.at != cbor.end)
        cbor_fail(&cbor, "further bytes follow the CBOR message");
    if (!(scanner->fault = cbor.fault) && !is_text(values[KEY_type], LITERAL("image"), &scanner->scratch)) {
        outline_whole_message(scanner);
        return DECTRIS_V2;
    }

    scanner->is_irregular |= cbor.fault != NULL;
    if (!scanner->channels)
        add_row(scanner, part_of(scanner, 1));
    Row *const row = scanner->rows;
    row->number = whole_number_of(values[KEY_image_id], &scanner->scratch);
    row->time = read_rational(values[KEY_start_time]);
    read_fields(scanner, row, 1, values[KEY_user_data], NULL);
    for (int64_t channel = 1; channel < scanner->channels; channel++) {
        Row *const other = row_at(scanner, scanner->rows, channel);
        other->number = row->number;
        other->time = row->time;
        memcpy(other->fields, row->fields, 8 * (size_t)scanner->field_count);
    }
    outline_cbor_member(scanner, KEY_type);
    outline_cbor_member(scanner, KEY_series_id);
    outline_cbor_member(scanner, KEY_series_unique_id);
    if (row->number < 0)
        outline_cbor_member(scanner, KEY_image_id);
    append_byte(&scanner->outline, BREAK);
    return DECTRIS_V2;
}

static Format format_of_json(Scanner *scanner)
{
    static const char *const OTHER_V1_KINDS[] = {"dheader",    "dseries_end", "dimage_d",        "dconfig",
                                                 "dflatfield", "dpixelmask",  "dcountrate_table"};
    const Value *const values = scanner->values[0], data = values[KEY_data];
    Bytes htype = LITERAL("");
    text_of(values[KEY_htype], &scanner->scratch.text, &htype);
    const Bytes kind = {htype.at, memrchr(htype.at, '-', size_of(htype))};
    if (kind.end && equal(kind, LITERAL("dimage")))
        return DECTRIS_V1;
    for (size_t i = 0; kind.end && i < COUNT(OTHER_V1_KINDS); i++) {
        const uint8_t *const other = (const uint8_t *)OTHER_V1_KINDS[i];
        if (equal(kind, (Bytes){other, other + strlen(OTHER_V1_KINDS[i])}))
            return NO_IMAGE;
    }
    if (values[KEY_jsonversion].form)
        return is_null(data) || number_of(data, &scanner->scratch) == 0 ? NO_IMAGE : SLS_RECEIVER;
    if (equal(htype, LITERAL("module")) && values[KEY_port].form)
        return SLS_SYNCHRONIZER;
    if (equal(htype, LITERAL("header")) || equal(htype, LITERAL("series_end")))
        return NO_IMAGE;
    return equal(htype, LITERAL("image")) || values[KEY_shape].form ? ARRAY : NO_IMAGE;
}

static Format read_message(Scanner *scanner)
{
    const Bytes first = part_of(scanner, 0);
    scanner->channels = scanner->counter = 0;
    scanner->outline.size = 0;
    scanner->is_irregular = false;
    scanner->fault = NULL;
    if (size_of(first) && (*first.at >> 5 == MAP || *first.at >> 5 == TAG))
        return scanner->part_count == 1 ? read_cbor(scanner) : NO_IMAGE;
    if (!read_part(scanner, 0, scanner->values[0]) &&
        !read_loose_object(&scanner->keys, first, scanner->values[0], &scanner->scratch))
        return NO_IMAGE;
    const Format format = format_of_json(scanner);
    if (format == DECTRIS_V1)
        read_dectris_v1(scanner);
    else if (format == ARRAY)
        read_array(scanner);
    else if (format == SLS_RECEIVER)
        read_sls_receiver(scanner);
    else if (format == SLS_SYNCHRONIZER)
        read_sls_synchronizer(scanner);
    return format;
}

// The table's last run, if the message that has just been read can join it.
static Run *run_to_continue(const Scanner *scanner, Table *table, Format format)
{
    if (!table->runs.size || scanner->is_irregular)
        return NULL;
    Run *const run = (Run *)(table->runs.data + table->runs.size) - 1;
    const Bytes outlines = content_of(&table->outlines);
    if (run->format != format || run->is_irregular || run->first + run->count != table->head.messages ||
        run->channels != scanner->channels ||
        !equal(content_of(&scanner->outline), (Bytes){outlines.at + run->outline_at, outlines.end}))
        return NULL;
    Row *const before = row_at(scanner, table->rows.data, run->first_row + (run->count - 1) * run->channels);
    // Where frameIndex begins again while the detector's own counter runs on, a new series may have begun.
    if (format == SLS_RECEIVER && scanner->rows->number <= before->number &&
        scanner->counter > run->last_counter)
        return NULL;
    for (int64_t channel = 0; channel < run->channels && !run->chunk_headers_differ; channel++) {
        const Row *const old = row_at(scanner, before, channel), *row = row_at(scanner, scanner->rows, channel);
        run->chunk_headers_differ =
            old->size < CHUNK_HEADER_BYTES || row->size < CHUNK_HEADER_BYTES ||
            memcmp(scanner->slot + old->offset, scanner->slot + row->offset, CHUNK_HEADER_BYTES);
    }
    return run;
}

// Part i of the message is slot[starts[i]:ends[i]], which the caller has checked to lie inside the slot.
static void add_message(Table *table, Scanner *scanner, const int64_t *starts, const int64_t *ends, int64_t parts)
{
    scanner->slot = table->head.slot;
    scanner->starts = starts;
    scanner->ends = ends;
    scanner->part_count = parts;
    const Format format = read_message(scanner);
    Run *const run = format == NO_IMAGE ? NULL : run_to_continue(scanner, table, format);
    if (run) {
        run->count++;
        run->last_counter = scanner->counter;
        run->progress[0] = run->progress[1];
        run->progress[1] = scanner->progress;
    } else if (format != NO_IMAGE) {
        const Run new = {.format = format,
                         .first = table->head.messages,
                         .count = 1,
                         .channels = scanner->channels,
                         .first_row = (int64_t)(table->rows.size / row_bytes(scanner)),
                         .outline_at = (int64_t)table->outlines.size,
                         .outline_bytes = (int64_t)scanner->outline.size,
                         .is_irregular = scanner->is_irregular,
                         .fault = scanner->fault,
                         .first_counter = scanner->counter,
                         .last_counter = scanner->counter,
                         .progress = {NAN, scanner->progress}};
        append(&table->runs, bytes_at(&new, sizeof new));
        append(&table->outlines, content_of(&scanner->outline));
    }
    append(&table->rows, bytes_at(scanner->rows, (size_t)scanner->channels * row_bytes(scanner)));
    add_parts(table, starts, ends, parts);
}

static void free_scanner(Scanner *scanner)
{
    Scratch *const scratch = &scanner->scratch;
    void *const owned[] = {scanner->path_keys, scanner->keys.names,   scanner->keys.next,
                           scanner->values[0], scanner->outline.data, scanner->rows,
                           scratch->key.data,  scratch->text.data,    scratch->document.data};
    for (size_t i = 0; i < COUNT(owned); i++)
        free(owned[i]);
    freelocale(scratch->c_locale);
    free(scanner);
}

// `paths` are in the order of their fields, and each field's in the order in which they are tried. They and
// their steps must outlive the scanner.
static Scanner *new_scanner(int64_t field_count, const Path *paths, int64_t path_count, const Step *steps)
{
    const Bytes known[] = {KNOWN_KEYS(AS_TEXT)};
    const size_t most_keys = KNOWN_KEY_COUNT + (size_t)path_count;
    Scanner *const scanner = allocate(sizeof *scanner);
    *scanner = (Scanner){
        .field_count = field_count,
        .path_count = path_count,
        .paths = paths,
        .steps = steps,
        .path_keys = allocate(most_keys * sizeof(int)),
        .keys = {.names = allocate(most_keys * sizeof(Bytes)), .next = allocate(most_keys * sizeof(int))},
        .values = {allocate(COUNT(scanner->values) * most_keys * sizeof(Value))},
        .scratch = {.c_locale = must_have(newlocale(LC_ALL_MASK, "C", (locale_t)0))},
    };
    scanner->rows = allocate(MAX_CHANNELS * row_bytes(scanner));
    for (size_t part = 1; part < COUNT(scanner->values); part++)
        scanner->values[part] = scanner->values[part - 1] + most_keys;
    for (int key = 0; key < KNOWN_KEY_COUNT; key++)
        add_key(&scanner->keys, known[key]);
    for (int64_t index = 0; index < path_count; index++)
        if (paths[index].step_count)
            scanner->path_keys[index] = add_key(&scanner->keys, steps[paths[index].first_step].key);
    return scanner;
}
