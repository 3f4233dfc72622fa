// Decodes the payloads of a whole batch into frames. No length or offset in a payload is trusted.
//
// Build constants:
//   ELEMENT  bytes that were shuffled as one element (1, 2 or 4); 0 for HDF5's lz4 framing, which
//            shuffles nothing and may store a block as it is
//   GROUP    work-items that share a block: 1 on a CPU, 32 on a GPU
//   WALKERS  work-items that share the search for a frame's blocks on a GPU; a multiple of 32
//
// `payloads` has an (offset into `wire`, size) pair for each frame; the chunk's 12-byte header is not
// part of it. Frames lie `stride` bytes apart in `frames`.

#define SOUND 0
#define CUT_SHORT 1
#define TRAILING_BYTES 2
#define BAD_BLOCK 3

#define LEFTOVER(frame_bytes) (ELEMENT ? (frame_bytes) % (8 * max(ELEMENT, 1)) : 0)

#if GROUP == 1
// AT16 loads or stores 16 unaligned bytes. It replaces vload16 and vstore16, which some CPU drivers carry out
// a byte at a time.
typedef struct __attribute__((packed, may_alias)) {
    uchar16 bytes;
} Unaligned16;
#define AT16(space, pointer) (((space Unaligned16 *)(pointer))->bytes)
#endif

#include "find_blocks.cl"
#include "lz4.cl"
#include "unshuffle.cl"

// Expands and unshuffles the blocks, one work-group for each. `block` has room for `block_bytes` + LZ4_SLACK.
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
decode_blocks(global const uchar *wire, global const ulong2 *payloads, global const uint *starts,
              global int *status, global uchar *frames, local uint4 *block, uint frame_bytes, uint stride,
              uint block_bytes, uint blocks)
{
    const uint index = get_group_id(0), frame = get_group_id(1), lane = get_local_id(0);
    starts += (size_t)frame * (blocks + 1);
    if (starts[blocks] == 0)
        return;
    global const uchar *chunk = wire + payloads[frame].x;
    global uchar *pixels = frames + (size_t)frame * stride;
    const uint blocked_bytes = frame_bytes - LEFTOVER(frame_bytes), blocks_end = starts[blocks] - 1;

    if (index == 0)
        for (uint i = lane; i < LEFTOVER(frame_bytes); i += GROUP)
            pixels[blocked_bytes + i] = chunk[blocks_end + i];
    if (index >= blocks)
        return;

    const uint begin = starts[index] + 4, end = index + 1 < blocks ? starts[index + 1] : blocks_end;
    const uint size = min(block_bytes, blocked_bytes - index * block_bytes);
    global uchar *out = pixels + index * block_bytes;
    if (ELEMENT == 0 && end - begin == size) {
        for (uint i = lane; i < size; i += GROUP)
            out[i] = chunk[begin + i];
        return;
    }
    if (lz4_expand(chunk + begin, end - begin, (local uchar *)block, size))
        unshuffle((local uchar *)block, size, out);
    else if (lane == 0)
        atomic_max(status + frame, BAD_BLOCK);
}
