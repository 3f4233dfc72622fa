// A side stream's messages are read within their bytes, and fill no more of the columns than there is.

#include "../core/core.c"

#include <assert.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    // Twice the same message, and too little room for both if it is dense.
    const Bytes texts[] = {LITERAL("x"), LITERAL("i0"), bytes_at(data, size), bytes_at(data, size)};
    const int64_t capacity = (int64_t)size / 8 + 1;
    int64_t *const frames = allocate((size_t)capacity * sizeof *frames), filled = 0;
    double *const values = allocate(2 * (size_t)capacity * sizeof *values);
    SideMessage messages[2] = {0};
    side_stream_read(texts, 2, 2, messages, frames, values, capacity);
    for (size_t i = 0; i < COUNT(messages); i++)
        filled += messages[i].fault ? 0 : messages[i].frame_count;
    assert(filled <= capacity);
    for (int64_t row = 0; row < filled; row++)
        assert(frames[row] >= 0);
    free(frames);
    free(values);
    return 0;
}
