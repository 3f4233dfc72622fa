// Steps over JSON and checks it, without building anything.
//
// It accepts what senders write though strict JSON forbids it: NaN and Infinity, bytes that are not UTF-8, a
// byte-order mark and closing NULs. The functions that step over something return where it ends, or NULL.

static const uint8_t *json_value(const uint8_t *at, const uint8_t *end, int depth);

static inline const uint8_t *json_space(const uint8_t *at, const uint8_t *end)
{
    while (at < end && (*at == ' ' || *at == '\n' || *at == '\t' || *at == '\r'))
        at++;
    return at;
}

// The code of the four hexadecimal digits at `at`, or -1.
static int json_hex(const uint8_t *at, const uint8_t *end)
{
    int code = 0;
    if (end - at < 4)
        return -1;
    for (int i = 0; i < 4; i++) {
        const int letter = (at[i] | 0x20) - 'a';
        if (!is_digit(at[i]) && (letter < 0 || letter > 5))
            return -1;
        code = code << 4 | (is_digit(at[i]) ? at[i] - '0' : letter + 10);
    }
    return code;
}

static const char JSON_ESCAPES[] = "\"\\/bfnrt", JSON_ESCAPED[] = "\"\\/\b\f\n\r\t";

// Steps over bytes of a string that need no attention, eight at a time. It may stop early.
static inline const uint8_t *json_plain(const uint8_t *at, const uint8_t *end)
{
    const uint64_t ones = UINT64_MAX / 255;
    for (uint64_t word; end - at >= 8; at += 8) {
        memcpy(&word, at, 8);
        word = le64toh(word);
        // A byte's top bit is set if it is a control character, a quote or a backslash, or follows one.
        const uint64_t low = (word - ones * ' ') | ((word ^ ones * '"') - ones) | ((word ^ ones * '\\') - ones);
        if (low & ~word & ones << 7)
            return at + __builtin_ctzll(low & ~word & ones << 7) / 8;
    }
    return at;
}

static inline const uint8_t *json_string(const uint8_t *at, const uint8_t *end)
{
    if (at == end || *at++ != '"')
        return NULL;
    while ((at = json_plain(at, end)) < end) {
        const uint8_t byte = *at++;
        if (byte == '"')
            return at;
        if (byte < ' ')
            return NULL;
        if (byte == '\\') {
            if (at == end || !(*at == 'u' ? json_hex(at + 1, end) >= 0 : memchr(JSON_ESCAPES, *at, 8) != NULL))
                return NULL;
            at++;
        }
    }
    return NULL;
}

static Bytes json_unescaped(Bytes inner, Buffer *scratch)
{
    scratch->size = 0;
    for (const uint8_t *at = inner.at; at < inner.end;) {
        if (*at != '\\') {
            append_byte(scratch, *at++);
        } else if (at[1] != 'u') {
            append_byte(scratch, (uint8_t)JSON_ESCAPED[strchr(JSON_ESCAPES, at[1]) - JSON_ESCAPES]);
            at += 2;
        } else {
            unsigned code = (unsigned)json_hex(at + 2, inner.end);
            at += 6;
            const int low = begins_with((Bytes){at, inner.end}, LITERAL("\\u")) ? json_hex(at + 2, inner.end) : -1;
            if (code >> 10 == 0x36 && low >> 10 == 0x37) {
                code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
                at += 6;
            }
            int further = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
            append_byte(scratch, further ? 0xff80u >> further | code >> 6 * further : code);
            while (further--)
                append_byte(scratch, 0x80 | (code >> 6 * further & 0x3f));
        }
    }
    return content_of(scratch);
}

// The text of a string that `json_string` has accepted. It lies in `scratch` if it had escapes.
static inline Bytes json_text(Bytes string, Buffer *scratch)
{
    const Bytes inner = {string.at + 1, string.end - 1};
    const uint8_t *at = json_plain(inner.at, string.end);
    while (at < inner.end && *at != '\\')
        at++;
    return at >= inner.end ? inner : json_unescaped(inner, scratch);
}

static inline const uint8_t *json_digits(const uint8_t *at, const uint8_t *end)
{
    const uint8_t *const first = at;
    while (at < end && is_digit(*at))
        at++;
    return at == first ? NULL : at;
}

static inline const uint8_t *json_number(const uint8_t *at, const uint8_t *end)
{
    at += *at == '-';
    at = at < end && *at == '0' ? at + 1 : json_digits(at, end);
    if (at && at < end && *at == '.')
        at = json_digits(at + 1, end);
    if (at && at < end && (*at | 0x20) == 'e')
        at = json_digits(at + 1 + (end - at > 1 && (at[1] == '+' || at[1] == '-')), end);
    return at;
}

// A walk over the members of an object or a list. When it is over, `at` is behind the last bracket, or NULL.
typedef struct {
    const uint8_t *at, *end;
    int depth;
    bool is_object, has_begun;
} JsonWalk;

static inline JsonWalk json_walk(const uint8_t *bracket, const uint8_t *end, int depth)
{
    return (JsonWalk){bracket + 1, end, depth + 1, *bracket == '{', false};
}

// `key` is a string with its quotes, and is left alone in a list.
static ALWAYS_INLINE bool json_next(JsonWalk *walk, Bytes *key, Bytes *value)
{
    const uint8_t *const end = walk->end, *at = json_space(walk->at, end);
    walk->at = NULL;
    if (at < end && *at == (walk->is_object ? '}' : ']')) {
        walk->at = at + 1;
        return false;
    }
    if (walk->has_begun) {
        if (at == end || *at != ',')
            return false;
        at = json_space(at + 1, end);
    }
    walk->has_begun = true;
    if (walk->is_object) {
        *key = (Bytes){at, json_string(at, end)};
        if (!key->end || (at = json_space(key->end, end)) == end || *at != ':')
            return false;
        at = json_space(at + 1, end);
    }
    const bool is_string = at < end && *at == '"' && walk->depth < MAX_DEPTH;
    *value = (Bytes){at, is_string ? json_string(at, end) : json_value(at, end, walk->depth)};
    return (walk->at = value->end) != NULL;
}

static const uint8_t *json_value(const uint8_t *at, const uint8_t *end, int depth)
{
    static const char *const WORDS[] = {"true", "false", "null", "NaN", "Infinity", "-Infinity"};
    if (at == end || depth >= MAX_DEPTH)
        return NULL;
    if (*at == '"')
        return json_string(at, end);
    if (*at == '{' || *at == '[') {
        JsonWalk walk = json_walk(at, end, depth);
        for (Bytes key, value; json_next(&walk, &key, &value);)
            ;
        return walk.at;
    }
    const uint8_t *const number_end = json_number(at, end);
    for (size_t i = 0; !number_end && i < COUNT(WORDS); i++) {
        const uint8_t *const word = (const uint8_t *)WORDS[i];
        if (begins_with((Bytes){at, end}, (Bytes){word, word + strlen(WORDS[i])}))
            return at + strlen(WORDS[i]);
    }
    return number_end;
}

// A part without what may surround its value. Empty if the part is over the limit.
static Bytes json_trimmed(Bytes part)
{
    if (size_of(part) > MAX_TEXT_BYTES)
        return (Bytes){part.at, part.at};
    part.at += begins_with(part, LITERAL("\xef\xbb\xbf")) ? 3 : 0;
    while (part.end > part.at && !part.end[-1])
        part.end--;
    return (Bytes){json_space(part.at, part.end), part.end};
}

// areaDetector's ZeroMQ plugin escapes nothing, and prints NaN as `nan` and an 8-bit integer as one byte. In
// its headers a value therefore runs up to the next key, whatever it holds.

// Where the value behind a key such as `"name":` begins, or NULL if no key is at `at`.
static const uint8_t *loose_key(const uint8_t *at, const uint8_t *end)
{
    const uint8_t *const quote = at < end && *at == '"' ? memchr(at + 1, '"', (size_t)(end - at - 1)) : NULL;
    return quote && end - quote > 1 && quote[1] == ':' ? quote + 2 : NULL;
}

// Takes the first member off `rest`. `key` has no quotes.
static bool loose_next(Bytes *rest, Bytes *key, Bytes *value)
{
    const uint8_t *const end = rest->end, *const begin = loose_key(rest->at, end);
    if (!begin || begin == end)
        return false;
    *key = (Bytes){rest->at + 1, begin - 2};
    *value = (Bytes){begin, end};
    rest->at = end;
    for (const uint8_t *at = begin + 1; at < end; at++) {
        const uint8_t *const next = at + 1 + (end - at > 1 && at[1] == ' ');
        if (*at == ',' && loose_key(next, end)) {
            value->end = at;
            rest->at = next;
            break;
        }
    }
    return true;
}
