// Compresses frames into bitshuffle-LZ4, for files. Each kernel's second dimension is the frame.
//
// The LZ4 has only runs of one byte as matches. In the bit planes of counts, that is nearly all there is to gain.
//
// Build constants:
//   pixel_t  an unsigned type of the pixels' size
//   BLOCK    bytes in a block, before it is compressed
//   SLOT     room for a compressed block, with its length in front

#define EIGHT_PIXELS (8 * (uint)sizeof(pixel_t))

// One work-item makes a byte of each bit plane from eight pixels. `eights` is how many of those a frame has.
kernel void shuffle_bits(global const uchar *restrict frames, global uchar *restrict shuffled, uint eights,
                         uint stride)
{
    const uint eight = get_global_id(0), in_block = BLOCK / EIGHT_PIXELS, block = eight / in_block;
    if (eight >= eights)
        return;
    const size_t frame = get_global_id(1) * stride;
    global const pixel_t *const pixels = (global const pixel_t *)(frames + frame) + 8 * eight;
    global uchar *const planes = shuffled + frame + block * BLOCK + eight % in_block;
    const uint plane_bytes = min(in_block, eights - block * in_block);
    for (uint byte = 0; byte < sizeof(pixel_t); byte++) {
        // An 8 x 8 matrix of bits, which three swaps transpose.
        ulong bits = 0, swapped;
        for (uint pixel = 0; pixel < 8; pixel++)
            bits |= (ulong)((pixels[pixel] >> 8 * byte) & 255) << 8 * pixel;
        swapped = (bits ^ bits >> 7) & 0x00aa00aa00aa00aaul;
        bits ^= swapped ^ swapped << 7;
        swapped = (bits ^ bits >> 14) & 0x0000cccc0000ccccul;
        bits ^= swapped ^ swapped << 14;
        swapped = (bits ^ bits >> 28) & 0x00000000f0f0f0f0ul;
        bits ^= swapped ^ swapped << 28;
        for (uint bit = 0; bit < 8; bit++)
            planes[(8 * byte + bit) * plane_bytes] = bits >> 8 * bit;
    }
}

// What a token's four bits cannot hold of a length.
static inline global uchar *put_long_length(global uchar *out, uint length)
{
    if (length < 15)
        return out;
    for (length -= 15; length >= 255; length -= 255)
        *out++ = 255;
    *out = length;
    return out + 1;
}

// Literals, and then `repeats` more of the last of them. A block's last sequence has no repeats.
static inline global uchar *put_sequence(global uchar *out, global const ulong *words, uint count, uint repeats)
{
    *out = min(8 * count, 15u) << 4 | (repeats ? min(repeats - 4, 15u) : 0);
    out = put_long_length(out + 1, 8 * count);
    for (uint word = 0; word < count; word++, out += 8)
        vstore8(as_uchar8(words[word]), 0, out);
    if (!repeats)
        return out;
    out[0] = 1;
    out[1] = 0;
    return put_long_length(out + 2, repeats - 4);
}

// One work-item for each of `blocks`, and one more for the last pixels, which fill no eight and stay as they are.
kernel void compress_blocks(global const uchar *restrict frames, global const uchar *restrict shuffled,
                            global uchar *restrict slots, global uint *restrict sizes, uint frame_bytes,
                            uint stride, uint blocks)
{
    const uint block = get_global_id(0), blocked_bytes = frame_bytes - frame_bytes % EIGHT_PIXELS;
    if (block > blocks)
        return;
    const size_t frame = get_global_id(1) * stride, entry = get_global_id(1) * (blocks + 1) + block;
    global uchar *const slot = slots + entry * SLOT;
    if (block == blocks) {
        sizes[entry] = frame_bytes - blocked_bytes;
        for (uint at = blocked_bytes; at < frame_bytes; at++)
            slot[at - blocked_bytes] = frames[frame + at];
        return;
    }
    global const ulong *const words = (global const ulong *)(shuffled + frame + block * BLOCK);
    const uint count = min((uint)BLOCK, blocked_bytes - block * BLOCK) / 8;
    global uchar *out = slot + 4;
    uint literals = 0;
    // LZ4 allows no match near a block's end, so the last two words are literals.
    for (uint word = 1; word + 2 < count; word++) {
        const ulong run = (words[word - 1] >> 56) * 0x0101010101010101ul;
        const uint first = word;
        while (word + 2 < count && words[word] == run)
            word++;
        if (word > first) {
            out = put_sequence(out, words + literals, first - literals, 8 * (word - first));
            literals = word;
        }
    }
    const uint length = put_sequence(out, words + literals, count - literals, 0) - (slot + 4);
    vstore4(as_uchar4(length).wzyx, 0, slot);
    sizes[entry] = 4 + length;
}

// One work-group moves a slot's content to its place. `starts` has one entry more than there are slots.
kernel void pack_blocks(global const uchar *restrict slots, global const uint *restrict starts,
                        global uchar *restrict packed)
{
    const size_t entry = get_group_id(0);
    const uint start = starts[entry], size = starts[entry + 1] - start;
    for (uint at = get_local_id(0); at < size; at += get_local_size(0))
        packed[start + at] = slots[entry * SLOT + at];
}
