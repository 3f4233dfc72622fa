// A value in a header of any encoding, and what can be asked of it. JSON and CBOR have been checked before.

typedef struct {
    Bytes bytes;
    enum { ABSENT, JSON, CBOR, PLAIN_TEXT, LOOSE, LOOSE_MEMBERS } form;
} Value;

// One step of a dotted path: a key and, if that is a number, the position in a list.
typedef struct {
    Bytes key;
    int64_t position;
} Step;

typedef struct {
    locale_t c_locale;
    // For text that had escapes or came in pieces. Each is overwritten by the next text of its kind.
    Buffer key, text, document;
} Scratch;

static inline bool head_of(Value value, Cbor *cbor, Head *head)
{
    int depth = 0;
    *cbor = cbor_at(value.bytes);
    return value.form == CBOR && cbor_untagged_head(cbor, head, &depth);
}

static bool text_of(Value value, Buffer *scratch, Bytes *text)
{
    Cbor cbor;
    Head head;
    const Bytes bytes = value.bytes;
    if (value.form == JSON && *bytes.at == '"')
        *text = json_text(bytes, scratch);
    else if (value.form == LOOSE && size_of(bytes) > 1 && *bytes.at == '"' && bytes.end[-1] == '"')
        *text = (Bytes){bytes.at + 1, bytes.end - 1};
    else if (value.form == PLAIN_TEXT)
        *text = bytes;
    else if (head_of(value, &cbor, &head) && head.major == TEXT_STRING)
        *text = cbor_string(&cbor, head, true, scratch);
    else
        return false;
    return true;
}

static bool is_text(Value value, Bytes wanted, Scratch *scratch)
{
    Bytes text;
    return text_of(value, &scratch->text, &text) && equal(text, wanted);
}

static inline bool is_null(Value value)
{
    return value.form == JSON && equal(value.bytes, LITERAL("null"));
}

// The value of a number or a boolean. Anything else gives NaN.
static double number_of(Value value, Scratch *scratch)
{
    Cbor cbor;
    Head head;
    if (value.form == CBOR)
        return head_of(value, &cbor, &head) ? cbor_number(head) : NAN;
    if (value.form != JSON && value.form != LOOSE)
        return NAN;
    if (equal(value.bytes, LITERAL("true")) || equal(value.bytes, LITERAL("false")))
        return *value.bytes.at == 't';
    const double number = number_in_text(value.bytes, scratch->c_locale);
    // JSON's integers have no limit, and one that is too large for a float is not infinite.
    const uint8_t *const digits = value.bytes.at + (*value.bytes.at == '-');
    if (isinf(number) && value.form == JSON && json_digits(digits, value.bytes.end) == value.bytes.end)
        return NAN;
    return number;
}

// The value of a frame field. Text counts too, since slsReceiver's added header holds nothing else.
static double field_of(Value value, Scratch *scratch)
{
    Bytes text;
    if (value.form == LOOSE && size_of(value.bytes) == 1 && !is_digit(*value.bytes.at))
        // An 8-bit integer. From 128 on, its value would depend on its sign, which is not sent.
        return *value.bytes.at < 128 ? *value.bytes.at : NAN;
    if (text_of(value, &scratch->text, &text))
        return number_in_text(text, scratch->c_locale);
    return number_of(value, scratch);
}

// A count or frame number, which may be written as a float. -1 if the value is no such thing.
static int64_t whole_number_of(Value value, Scratch *scratch)
{
    Cbor cbor;
    Head head;
    int64_t whole;
    if (value.form == ABSENT)
        return -1;
    if (value.form == CBOR) {
        if (!head_of(value, &cbor, &head) || (head.major == SIMPLE && head.info < HALF_FLOAT))
            return -1;
        if (head.major == UNSIGNED)
            return head.argument <= INT64_MAX ? (int64_t)head.argument : -1;
    } else if (read_digits(value.bytes, &whole)) {
        return whole;
    } else if (*value.bytes.at == 't' || *value.bytes.at == 'f') {
        return -1;
    }
    const double number = number_of(value, scratch);
    return number >= 0 && number < 0x1p63 && number == floor(number) ? (int64_t)number : -1;
}

// The member of a map or list that a step names. Of a key that occurs twice, the last counts.
static Value member_of(Value parent, const Step *step, Scratch *scratch)
{
    Value found = {0};
    Bytes key = {0}, value;
    Cbor cbor;
    Head head;
    int64_t position = 0;
    if (parent.form == JSON && (*parent.bytes.at == '{' || *parent.bytes.at == '[')) {
        for (JsonWalk walk = json_walk(parent.bytes.at, parent.bytes.end, 0); json_next(&walk, &key, &value);)
            if (walk.is_object ? equal(json_text(key, &scratch->key), step->key) : position++ == step->position)
                found = (Value){value, JSON};
    } else if (parent.form == LOOSE_MEMBERS) {
        while (loose_next(&parent.bytes, &key, &value))
            if (equal(key, step->key))
                found = (Value){value, LOOSE};
    } else if (head_of(parent, &cbor, &head) && (head.major == MAP || head.major == LIST)) {
        while (cbor_has_more(&cbor, &head)) {
            const bool is_it = head.major == LIST ? position++ == step->position
                                                  : cbor_key(&cbor, &key, &scratch->key) && equal(key, step->key);
            value.at = cbor.at;
            cbor_item(&cbor, 0);
            if (is_it && !cbor.fault)
                found = (Value){{value.at, cbor.at}, CBOR};
        }
    }
    return found;
}

// Free text as the JSON that it holds, or else as it is.
static Value document_in(Bytes text)
{
    const Bytes trimmed = json_trimmed(text);
    const uint8_t *const end = json_value(trimmed.at, trimmed.end, 0);
    if (end && json_space(end, trimmed.end) == trimmed.end)
        return (Value){{trimmed.at, end}, JSON};
    return (Value){text, PLAIN_TEXT};
}

// The keys at the top of a header that anything reads. Their values are noted in the one walk that checks it.

#define KEY_BUCKETS 256

typedef struct {
    Bytes *names;
    int *next, count;
    int first[KEY_BUCKETS];  // positions count from 1, so that 0 ends a chain
} Keys;

static inline unsigned bucket_of(Bytes name)
{
    return name.at == name.end ? 0 : (31 * (unsigned)size_of(name) + 7u * *name.at + name.end[-1]) % KEY_BUCKETS;
}

// The key's index, or -1.
static inline int find_key(const Keys *keys, Bytes name)
{
    int position = keys->first[bucket_of(name)];
    while (position && !equal(keys->names[position - 1], name))
        position = keys->next[position - 1];
    return position - 1;
}

static int add_key(Keys *keys, Bytes name)
{
    if (find_key(keys, name) < 0) {
        keys->names[keys->count] = name;
        keys->next[keys->count] = keys->first[bucket_of(name)];
        keys->first[bucket_of(name)] = ++keys->count;
    }
    return find_key(keys, name);
}

static inline void forget_values(const Keys *keys, Value *values)
{
    for (int key = 0; key < keys->count; key++)
        values[key].form = ABSENT;
}

// Returns where the last sound member ends.
static inline const uint8_t *note_members(const Keys *keys, JsonWalk *walk, Value *values, Scratch *scratch)
{
    const uint8_t *sound_to = walk->at;
    for (Bytes name = {0}, value; json_next(walk, &name, &value); sound_to = value.end) {
        const int key = find_key(keys, json_text(name, &scratch->key));
        if (key >= 0)
            values[key] = (Value){value, JSON};
    }
    return sound_to;
}

// Returns whether the part is one JSON object. If not, all the values are absent.
static bool read_json_object(const Keys *keys, Bytes part, Value *values, Scratch *scratch)
{
    forget_values(keys, values);
    part = json_trimmed(part);
    if (part.at == part.end || *part.at != '{')
        return false;
    JsonWalk walk = json_walk(part.at, part.end, 0);
    note_members(keys, &walk, values, scratch);
    if (walk.at && json_space(walk.at, part.end) == part.end)
        return true;
    forget_values(keys, values);
    return false;
}

// The same for a header of areaDetector's plugin that is not JSON. Its last member is `ndattr`.
static bool read_loose_object(const Keys *keys, Bytes part, Value *values, Scratch *scratch)
{
    const Bytes opening = LITERAL("\"ndattr\":{");
    const bool is_adzmq = begins_with(part, LITERAL("{\"htype\":\"array-1.0\"")) ||
                          begins_with(part, LITERAL("{\"htype\":[\"array-1.0\""));
    if (!is_adzmq || size_of(part) > MAX_TEXT_BYTES || part.end[-1] != '}' || part.end[-2] != '}')
        return false;
    const uint8_t *const attributes = memmem(part.at, size_of(part), opening.at, size_of(opening));
    if (!attributes)
        return false;
    // What comes before the attributes is JSON.
    JsonWalk walk = json_walk(part.at, attributes, 0);
    const uint8_t *const comma = json_space(note_members(keys, &walk, values, scratch), attributes);
    if (comma == attributes || *comma != ',' || json_space(comma + 1, attributes) != attributes)
        return false;
    const int key = find_key(keys, LITERAL("ndattr"));
    if (key >= 0)
        values[key] = (Value){{attributes + size_of(opening), part.end - 2}, LOOSE_MEMBERS};
    return true;
}
