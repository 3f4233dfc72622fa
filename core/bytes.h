// Stretches of received bytes, a buffer that grows, and numbers written as text.

#define MAX_DEPTH 64
#define MAX_TEXT_BYTES (16 << 20)
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define COUNT(array) (sizeof array / sizeof *array)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// All that is allocated here is bounded by the messages that are held. Without that much memory, no frame could
// be accounted for, so the process ends.
static void *must_have(void *memory)
{
    if (!memory) {
        fputs("ingestd: out of memory while receiving\n", stderr);
        _exit(1);
    }
    return memory;
}

static void *allocate(size_t size)
{
    return must_have(calloc(1, size));
}

typedef struct {
    const uint8_t *at, *end;
} Bytes;

#define LITERAL(text) ((Bytes){(const uint8_t *)text, (const uint8_t *)text + sizeof text - 1})

static inline Bytes bytes_at(const void *at, size_t size)
{
    return (Bytes){at, (const uint8_t *)at + size};
}

static inline size_t size_of(Bytes bytes)
{
    return (size_t)(bytes.end - bytes.at);
}

static inline bool begins_with(Bytes bytes, Bytes prefix)
{
    return size_of(bytes) >= size_of(prefix) &&
           (prefix.at == prefix.end || !memcmp(bytes.at, prefix.at, size_of(prefix)));
}

static inline bool equal(Bytes a, Bytes b)
{
    return size_of(a) == size_of(b) && begins_with(a, b);
}

static inline bool is_digit(uint8_t byte)
{
    return byte >= '0' && byte <= '9';
}

typedef struct {
    uint8_t *data;
    size_t size, capacity;
} Buffer;

static inline void append(Buffer *buffer, Bytes bytes)
{
    const size_t needed = buffer->size + size_of(bytes);
    if (needed > buffer->capacity)
        buffer->data = must_have(realloc(buffer->data, buffer->capacity = 2 * needed + 64));
    if (bytes.at != bytes.end)
        memcpy(buffer->data + buffer->size, bytes.at, size_of(bytes));
    buffer->size = needed;
}

static inline void append_byte(Buffer *buffer, unsigned value)
{
    const uint8_t byte = (uint8_t)value;
    append(buffer, (Bytes){&byte, &byte + 1});
}

static inline Bytes content_of(const Buffer *buffer)
{
    return buffer->size ? (Bytes){buffer->data, buffer->data + buffer->size} : LITERAL("");
}

// Whether the text is only digits and fits an int64.
static bool read_digits(Bytes text, int64_t *number)
{
    *number = 0;
    for (const uint8_t *at = text.at; at < text.end; at++)
        if (!is_digit(*at) || __builtin_mul_overflow(*number, 10, number) ||
            __builtin_add_overflow(*number, *at - '0', number))
            return false;
    return text.at != text.end;
}

// Reads the likes of -12.75 several times faster than strtod. With at most 15 digits, both they and the power of
// ten are exact as doubles, so their quotient is rounded correctly.
static bool read_short_decimal(Bytes text, double *number)
{
    const uint8_t *const first = text.at + begins_with(text, LITERAL("-")), *point = NULL;
    int64_t digits = 0, divisor = 1;
    if (text.end - first < 2 || text.end - first > 15)
        return false;
    for (const uint8_t *at = first; at < text.end; at++) {
        if (is_digit(*at)) {
            digits = 10 * digits + (*at - '0');
            divisor *= point ? 10 : 1;
        } else if (*at == '.' && !point) {
            point = at;
        } else {
            return false;
        }
    }
    *number = (first == text.at ? (double)digits : -(double)digits) / (double)divisor;
    return true;
}

// A decimal number, `nan` or `inf`, with any white space around it. Anything else gives NaN.
static double number_in_text(Bytes text, locale_t c_locale)
{
    int64_t whole;
    if (read_digits(text, &whole))
        return (double)whole;
    double number;
    if (read_short_decimal(text, &number))
        return number;
    char copy[512], *stop;
    while (text.at < text.end && memchr(" \t\n\v\f\r", text.end[-1], 6))
        text.end--;
    if (text.at == text.end || size_of(text) >= sizeof copy)
        return NAN;
    memcpy(copy, text.at, size_of(text));
    copy[size_of(text)] = 0;
    // strtod would also take hexadecimal numbers.
    number = strpbrk(copy, "xX") ? NAN : strtod_l(copy, &stop, c_locale);
    return isnan(number) || stop != copy + size_of(text) ? NAN : number;
}
