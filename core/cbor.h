// Steps over CBOR (RFC 8949) and checks it, without building anything or touching a byte string's content.

#define MAX_CBOR_ITEMS 200000

enum { UNSIGNED, NEGATIVE, BYTE_STRING, TEXT_STRING, LIST, MAP, TAG, SIMPLE };
enum { FALSE_VALUE = 20, TRUE_VALUE, HALF_FLOAT = 25, SINGLE_FLOAT, DOUBLE_FLOAT, INDEFINITE = 31, BREAK = 0xff };

typedef struct {
    const uint8_t *at, *end;
    size_t items, text_bytes;
    const char *fault;  // the first; after it, every function returns at once
    // While `outline` is set, the items are copied to it with their byte strings left empty. With `origin`, each
    // holds instead its `cbor_place`, as two int64 in this machine's byte order.
    Buffer *outline;
    const uint8_t *outlined_to, *origin;
    Bytes byte_string;  // the content of the last one or, if it came in pieces, its whole item
    bool is_in_pieces;
} Cbor;

typedef struct {
    int major, info;
    uint64_t argument;
} Head;

typedef struct {
    int64_t offset, size;
} Place;

static const char CUT_SHORT[] = "the CBOR message is cut short";

static inline Cbor cbor_at(Bytes bytes)
{
    return (Cbor){.at = bytes.at, .end = bytes.end};
}

static inline bool cbor_fail(Cbor *cbor, const char *fault)
{
    cbor->fault = cbor->fault ? cbor->fault : fault;
    return false;
}

static ALWAYS_INLINE bool cbor_head(Cbor *cbor, Head *head)
{
    if (cbor->fault || cbor->at == cbor->end)
        return cbor_fail(cbor, CUT_SHORT);
    if (++cbor->items > MAX_CBOR_ITEMS)
        return cbor_fail(cbor, "the CBOR message has more than 200000 items");
    *head = (Head){*cbor->at >> 5, *cbor->at & 31, *cbor->at & 31};
    cbor->at++;
    if (head->info < 24 || (head->info == INDEFINITE && head->major >= BYTE_STRING && head->major <= MAP))
        return true;
    if (head->info > DOUBLE_FLOAT)
        return cbor_fail(cbor, "a CBOR byte is out of place");
    const int width = 1 << (head->info - 24);
    if (cbor->end - cbor->at < width)
        return cbor_fail(cbor, CUT_SHORT);
    uint64_t word = 0;
    if (cbor->end - cbor->at >= 8)
        memcpy(&word, cbor->at, 8);
    else
        memcpy(&word, cbor->at, (size_t)width);
    head->argument = be64toh(word) >> (64 - 8 * width);
    cbor->at += width;
    if (head->major == SIMPLE && width == 1 && head->argument < 32)
        return cbor_fail(cbor, "a CBOR byte is out of place");
    return true;
}

// The head behind any tags that change nothing for us: the two kinds of date, and "self-described CBOR".
static inline bool cbor_untagged_head(Cbor *cbor, Head *head, int *depth)
{
    while (cbor_head(cbor, head)) {
        if (head->major != TAG || (head->argument > 1 && head->argument != 55799))
            return true;
        if (++*depth > MAX_DEPTH)
            return cbor_fail(cbor, "the CBOR message is nested more than 64 deep");
    }
    return false;
}

// Whether a list, map or string of pieces has another member. It counts `head` down.
static inline bool cbor_has_more(Cbor *cbor, Head *head)
{
    if (cbor->fault)
        return false;
    if (head->info != INDEFINITE)
        return head->argument ? head->argument-- : false;
    if (cbor->at == cbor->end)
        return cbor_fail(cbor, CUT_SHORT);
    if (*cbor->at != BREAK)
        return true;
    cbor->at++;
    return false;
}

static inline Bytes cbor_take(Cbor *cbor, uint64_t size)
{
    const uint8_t *const begin = cbor->at;
    if (size > (uint64_t)(cbor->end - begin))
        cbor_fail(cbor, CUT_SHORT);
    else
        cbor->at += size;
    return (Bytes){begin, cbor->at};
}

// Steps over the string behind `head`. Several pieces are joined in `scratch`, if there is one.
static ALWAYS_INLINE Bytes cbor_string(Cbor *cbor, Head head, bool is_text, Buffer *scratch)
{
    Bytes content = {cbor->at, cbor->at};
    size_t size = 0, pieces = 0;
    if (head.info != INDEFINITE)
        size = size_of(content = cbor_take(cbor, head.argument));
    for (Head piece; head.info == INDEFINITE && cbor_has_more(cbor, &head) && cbor_head(cbor, &piece);) {
        if (piece.major != head.major || piece.info == INDEFINITE)
            cbor_fail(cbor, "a CBOR string of indefinite length has a foreign piece");
        size += size_of(content = cbor_take(cbor, piece.argument));
        if (scratch && size <= MAX_TEXT_BYTES) {
            scratch->size = pieces ? scratch->size : 0;
            append(scratch, content);
        }
        pieces++;
    }
    if (is_text && (cbor->text_bytes += size) > MAX_TEXT_BYTES)
        cbor_fail(cbor, "the CBOR message's text is over the limit of 16 MiB");
    if (!is_text)
        cbor->is_in_pieces = pieces > 1;
    return scratch && pieces > 1 ? content_of(scratch) : content;
}

// Steps over a map's key. Returns whether it is a string, of either kind, and then gives its text.
static ALWAYS_INLINE bool cbor_key(Cbor *cbor, Bytes *text, Buffer *scratch)
{
    Head head;
    if (!cbor_head(cbor, &head))
        return false;
    if (head.major >= LIST && head.major <= TAG)
        return cbor_fail(cbor, "a CBOR map has a key that is no text or number");
    if (head.major != BYTE_STRING && head.major != TEXT_STRING)
        return false;
    *text = cbor_string(cbor, head, true, scratch);
    return !cbor->fault;
}

// Where the last byte string lies. A negative size is that of a whole item, whose pieces have to be joined.
static inline Place cbor_place(const Cbor *cbor, const uint8_t *origin)
{
    const int64_t size = (int64_t)size_of(cbor->byte_string);
    return (Place){cbor->byte_string.at - origin, cbor->is_in_pieces ? -size : size};
}

static void cbor_any_item(Cbor *cbor, int depth);

// Steps over a small map from short texts to plain numbers, such as one of a thousand spots. It moves nothing and
// returns false for any other map, and near the end or a limit, where each byte needs its check.
static ALWAYS_INLINE bool cbor_small_map(Cbor *cbor)
{
    enum { SMALL = 24, MEMBER_BYTES = SMALL + 9 };
    const uint8_t *at = cbor->at;
    const size_t members = *at++ & 31;
    size_t text_bytes = cbor->text_bytes;
    if (members >= SMALL || (size_t)(cbor->end - at) < members * MEMBER_BYTES)
        return false;
    for (size_t member = 0; member < members; member++) {
        const uint8_t key_bytes = *at - (TEXT_STRING << 5);
        if (key_bytes >= SMALL)
            return false;
        text_bytes += key_bytes;
        at += 1 + key_bytes;
        const int major = *at >> 5, info = *at & 31;
        if (*at == (SIMPLE << 5 | DOUBLE_FLOAT))
            at += 9;
        else if (*at == (SIMPLE << 5 | SINGLE_FLOAT))
            at += 5;
        else if (major <= NEGATIVE ? info > DOUBLE_FLOAT : major != SIMPLE || info >= SMALL)
            return false;
        else
            at += 1 + (info < SMALL ? 0 : 1 << (info - SMALL));
    }
    if (cbor->fault || cbor->items + 1 + 2 * members > MAX_CBOR_ITEMS || text_bytes > MAX_TEXT_BYTES)
        return false;
    cbor->at = at;
    cbor->items += 1 + 2 * members;
    cbor->text_bytes = text_bytes;
    return true;
}

// Most items are numbers or small maps of them, which are stepped over here without a call.
static ALWAYS_INLINE void cbor_item(Cbor *cbor, int depth)
{
    Head head;
    const int major = cbor->at < cbor->end && depth < MAX_DEPTH ? *cbor->at >> 5 : TAG;
    if (major <= NEGATIVE || major == SIMPLE)
        cbor_head(cbor, &head);
    else if (major != MAP || !cbor_small_map(cbor))
        cbor_any_item(cbor, depth);
}

static void cbor_any_item(Cbor *cbor, int depth)
{
    const uint8_t *const begin = cbor->at;
    Head head;
    Bytes key;
    if (depth > MAX_DEPTH)
        cbor_fail(cbor, "the CBOR message is nested more than 64 deep");
    if (!cbor_head(cbor, &head))
        return;
    switch (head.major) {
    case BYTE_STRING:
        cbor->byte_string = cbor_string(cbor, head, false, NULL);
        if (cbor->is_in_pieces)
            cbor->byte_string = (Bytes){begin, cbor->at};
        if (cbor->outline) {
            append(cbor->outline, (Bytes){cbor->outlined_to, begin});
            const Place place = cbor->origin ? cbor_place(cbor, cbor->origin) : (Place){0, 0};
            const unsigned size = cbor->origin ? sizeof place : 0;
            append_byte(cbor->outline, BYTE_STRING << 5 | size);
            append(cbor->outline, (Bytes){(const uint8_t *)&place, (const uint8_t *)&place + size});
            cbor->outlined_to = cbor->at;
        }
        break;
    case TEXT_STRING:
        cbor_string(cbor, head, true, NULL);
        break;
    case LIST:
    case MAP:
        while (cbor_has_more(cbor, &head)) {
            if (head.major == MAP)
                cbor_key(cbor, &key, NULL);
            cbor_item(cbor, depth + 1);
        }
        break;
    case TAG:
        cbor_item(cbor, depth + 1);
    }
}

// The value of an integer, a float or a boolean. Anything else gives NaN.
static double cbor_number(Head head)
{
    if (head.major == UNSIGNED)
        return (double)head.argument;
    if (head.major == NEGATIVE)
        return head.argument == UINT64_MAX ? -0x1p64 : -(double)(head.argument + 1);
    if (head.major != SIMPLE)
        return NAN;
    if (head.info == HALF_FLOAT) {
        const int exponent = head.argument >> 10 & 31, fraction = head.argument & 1023;
        const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                            : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                           : ldexp(fraction, -24);
        return head.argument >> 15 ? -size : size;
    }
    if (head.info == SINGLE_FLOAT)
        return (union { uint32_t bits; float value; }){(uint32_t)head.argument}.value;
    if (head.info == DOUBLE_FLOAT)
        return (union { uint64_t bits; double value; }){head.argument}.value;
    return head.info == FALSE_VALUE ? 0 : head.info == TRUE_VALUE ? 1 : NAN;
}
