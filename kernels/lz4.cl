// Expands one bare LZ4 block into local memory, with the GROUP work-items of a work-group.

#define LZ4_SLACK 64  // bytes beyond a block's end that the CPU form may overwrite

// Adds the extension bytes that follow a length field of 15. Returns false if the input ends first. The sum
// cannot overflow, since the loop gives up at 2^30, which is larger than any block.
static inline bool lz4_extend(global const uchar *in, uint size, uint *read, uint *length)
{
    uint more;
    do {
        if (*read >= size || *length > (1u << 30))
            return false;
        more = in[(*read)++];
        *length += more;
    } while (more == 255);
    return true;
}

#if GROUP == 1

// A CPU copies 16 bytes as fast as one, so copy too much and let the next sequence overwrite it.
static inline void lz4_literals(global const uchar *in, uint available, local uchar *out, uint length)
{
    if (length + 16 <= available) {
        uint i = 0;
        do
            AT16(local, out + i) = AT16(global const, in + i);
        while ((i += 16) < length);
    } else {
        for (uint i = 0; i < length; i++)
            out[i] = in[i];
    }
}

static inline void lz4_match(local uchar *block, uint at, uint offset, uint length)
{
    local uchar *out = block + at;
    local const uchar *from = out - offset;
    uint i = 0;
    if (offset <= 2) {
        const uchar16 pattern = as_uchar16((ushort8)as_ushort((uchar2)(from[0], out[-1])));
        do
            AT16(local, out + i) = pattern;
        while ((i += 16) < length);
        return;
    }
    if (offset < 16) {
        // Repeat the pattern bytewise until a whole number of its periods spans a vector.
        const uint period = (15 / offset + 1) * offset, head = min(length, period - offset);
        for (; i < head; i++)
            out[i] = from[i];
        from = out - period;
    }
    for (; i < length; i += 16)
        AT16(local, out + i) = AT16(local const, from + i);
}

#else

static inline void lz4_literals(global const uchar *in, uint available, local uchar *out, uint length)
{
#pragma unroll 1
    for (uint i = get_local_id(0); i < length; i += GROUP)
        out[i] = in[i];
}

// Copies a match. One that overlaps its own output is its first `offset` bytes repeated, so each work-item
// reads only those, and none has to wait for another.
static inline void lz4_repeat_bytes(local uchar *out, uint offset, uint length)
{
    const uint lane = get_local_id(0);
    local const uchar *from = out - offset;
    if (offset >= length || offset == 1) {
        const uint step = offset != 1;
#pragma unroll 1
        for (uint i = lane; i < length; i += GROUP)
            out[i] = from[i * step];
    } else {
#pragma unroll 1
        for (uint i = lane; i < length; i += GROUP)
            out[i] = from[i % offset];
    }
}

// Every work-item takes the same path through here, as the barriers require.
static inline void lz4_match(local uchar *block, uint at, uint offset, uint length)
{
    barrier(CLK_LOCAL_MEM_FENCE);
    if (length < 8 * GROUP) {
        lz4_repeat_bytes(block + at, offset, length);
        return;
    }
    // Empty bit planes make long matches, which are quicker to copy in words. Copy bytes until the output is
    // aligned and a period of whole words lies behind it, and then copy words.
    const uint period = offset % 4 == 0 ? offset : offset % 2 == 0 ? 2 * offset : 4 * offset;
    const uint head = min(length, (at + period - offset + 3) / 4 * 4 - at);
    lz4_repeat_bytes(block + at, offset, head);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (head < length) {
        const uint lane = get_local_id(0), words = (length - head) / 4, period_words = period / 4;
        local uint *out = (local uint *)(block + at + head);
        local const uint *from = out - period_words;
        const uint step = GROUP % period_words;
        for (uint i = lane, source = lane % period_words; i < words; i += GROUP) {
            out[i] = from[source];
            source += step;
            source -= source >= period_words ? period_words : 0;
        }
        const uint last = 4 * words + lane;
        if (head + last < length)
            ((local uchar *)out)[last] = ((local const uchar *)from)[last % period];
    }
}

#endif

// Expands a block. Returns whether it was valid and gave exactly `block_size` bytes.
static inline bool lz4_expand(global const uchar *in, uint size, local uchar *block, uint block_size)
{
    uint read = 0, written = 0;
    bool finished = false;
    while (read < size) {
        const uint token = in[read++];
        uint length = token >> 4;
        if (length == 15 && !lz4_extend(in, size, &read, &length))
            break;
        if (length > size - read || length > block_size - written)
            break;
        lz4_literals(in + read, size - read, block + written, length);
        read += length;
        written += length;
        if (size - read < 2) {
            finished = read == size;
            break;
        }

        const uint offset = in[read] | (uint)in[read + 1] << 8;
        read += 2;
        length = (token & 15) + 4;
        if (length == 19 && !lz4_extend(in, size, &read, &length))
            break;
        if (offset - 1 >= written || length > block_size - written)
            break;
        lz4_match(block, written, offset, length);
        written += length;
    }
#if GROUP > 1
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    return finished && written == block_size;
}
