// Reads the JSON messages of `input.streams` into columns: the frame numbers, and a row of values for each field.

// ingestd/pipeline/streams/messages.py words the faults, and has the same members as `SideMessage`.
enum { NO_FAULT, NO_OBJECT, NO_FRAME, NO_FIELD, BAD_SERIES, BAD_FRAME, BAD_VALUE, OTHER_LENGTH };
enum { FRAME_KEY, SERIES_KEY };

typedef struct {
    int64_t fault, series, frame_count;
    int64_t field, value_count;  // of the field at fault
} SideMessage;

typedef struct {
    Keys keys;
    Value *members;
    Scratch scratch;
    const Bytes *fields;
    int64_t field_count, capacity, filled;
    int64_t *frames;
    double *values;
} SideReader;

// Scripts also write whole numbers as floats or as text. Returns -1 for anything else.
static int64_t count_of(Value value, Scratch *scratch)
{
    Bytes text;
    if (text_of(value, &scratch->text, &text))
        value = (Value){text, size_of(text) ? LOOSE : ABSENT};
    return whole_number_of(value, scratch);
}

// Reads a number, or a list of them, into a field's row or, with `field` -1, into the frame numbers.
// Returns how many there are, or -1.
static int64_t read_column(SideReader *reader, Value given, int64_t field)
{
    const bool is_list = *given.bytes.at == '[';
    JsonWalk walk = json_walk(given.bytes.at, given.bytes.end, 0);
    int64_t row = reader->filled;
    for (Value one = given; is_list ? json_next(&walk, NULL, &one.bytes) : row == reader->filled; row++) {
        if (row == reader->capacity)
            return -1;
        if (field < 0) {
            if ((reader->frames[row] = count_of(one, &reader->scratch)) < 0)
                return -1;
        } else {
            const double number = reader->values[field * reader->capacity + row] = number_of(one, &reader->scratch);
            if (isnan(number) && !is_null(one) && *one.bytes.at != 'N')
                return -1;
        }
    }
    return row - reader->filled;
}

// Returns the fault. Only a message without one adds to the columns.
static int read_side_message(SideReader *reader, Bytes text, SideMessage *message)
{
    const Value *const members = reader->members;
    if (!read_json_object(&reader->keys, text, reader->members, &reader->scratch))
        return NO_OBJECT;
    if (members[FRAME_KEY].form == ABSENT)
        return NO_FRAME;
    message->series = count_of(members[SERIES_KEY], &reader->scratch);
    if (message->series < 0 && members[SERIES_KEY].form != ABSENT && !is_null(members[SERIES_KEY]))
        return BAD_SERIES;
    if ((message->frame_count = read_column(reader, members[FRAME_KEY], -1)) < 0)
        return BAD_FRAME;
    bool has_field = false;
    for (int64_t field = 0; field < reader->field_count; field++) {
        const Value given = members[find_key(&reader->keys, reader->fields[message->field = field])];
        has_field |= given.form != ABSENT;
        if (given.form == ABSENT || is_null(given)) {
            for (int64_t row = 0; row < message->frame_count; row++)
                reader->values[field * reader->capacity + reader->filled + row] = NAN;
        } else if ((message->value_count = read_column(reader, given, field)) != message->frame_count) {
            return message->value_count < 0 ? BAD_VALUE : OTHER_LENGTH;
        }
    }
    reader->filled += has_field ? message->frame_count : 0;
    return has_field ? NO_FAULT : NO_FIELD;
}

// `reader` has its fields and columns set, and all else zero.
static void read_side_messages(SideReader *reader, const Bytes *texts, SideMessage *messages, int64_t count)
{
    const size_t most_keys = (size_t)reader->field_count + 2;
    Scratch *const scratch = &reader->scratch;
    reader->keys.names = allocate(most_keys * sizeof(Bytes));
    reader->keys.next = allocate(most_keys * sizeof(int));
    reader->members = allocate(most_keys * sizeof(Value));
    scratch->c_locale = must_have(newlocale(LC_ALL_MASK, "C", (locale_t)0));
    add_key(&reader->keys, LITERAL("frame"));
    add_key(&reader->keys, LITERAL("series"));
    for (int64_t field = 0; field < reader->field_count; field++)
        add_key(&reader->keys, reader->fields[field]);
    for (int64_t index = 0; index < count; index++)
        messages[index].fault = read_side_message(reader, texts[index], messages + index);
    void *const owned[] = {reader->keys.names, reader->keys.next, reader->members, scratch->key.data, scratch->text.data};
    for (size_t i = 0; i < COUNT(owned); i++)
        free(owned[i]);
    freelocale(scratch->c_locale);
}
