// Finds where each block of a chunk begins. A chunk has no index, only a length word in front of each block.
//
// Both kernels write `blocks` + 1 entries of `starts` for each frame. The first `blocks` are the offsets of
// the length words. The last is the end of the blocks plus one, or 0 if the lengths do not add up to the
// payload.

#define STUCK 0xffffffffu
#define SEGMENTS 32

static inline uint big_endian_word(global const uchar *p)
{
    return (uint)p[0] << 24 | (uint)p[1] << 16 | (uint)p[2] << 8 | p[3];
}

// Where the next length word stands, or STUCK if this block does not end by `limit`.
static inline uint step_over(global const uchar *chunk, uint position, uint limit)
{
    if (limit - position < 4)
        return STUCK;
    const uint length = big_endian_word(chunk + position);
    return length > limit - position - 4 ? STUCK : position + 4 + length;
}

// Follows the chain of length words from `position` to the first one at or beyond `stop`. Returns that offset
// and the number of blocks passed, and writes the offsets of the first `room` blocks to `starts`.
static inline uint2 walk(global const uchar *chunk, uint position, uint stop, uint limit, global uint *starts,
                         uint room)
{
    uint count = 0;
    while (position < stop) {
        if (count < room)
            starts[count] = position;
        position = step_over(chunk, position, limit);
        count += position != STUCK;
    }
    return (uint2)(position, count);
}

static inline void conclude(uint2 walked, uint size, uint leftover, uint blocks, global uint *starts,
                            global int *status)
{
    const int found = size < leftover || walked.y < blocks                 ? CUT_SHORT
                      : walked.y > blocks || walked.x != size - leftover ? TRAILING_BYTES
                                                                         : SOUND;
    starts[blocks] = found == SOUND ? walked.x + 1 : 0;
    *status = found;
}

// Walks each frame's chain with one work-item.
kernel void find_blocks(global const uchar *wire, global const ulong2 *payloads, global uint *starts,
                        global int *status, uint frame_bytes, uint blocks, uint frames)
{
    const uint frame = get_global_id(0);
    if (frame >= frames)
        return;
    const uint size = payloads[frame].y, leftover = LEFTOVER(frame_bytes), limit = size - min(size, leftover);
    starts += (size_t)frame * (blocks + 1);
    const uint2 walked = walk(wire + payloads[frame].x, 0, limit, limit, starts, blocks);
    conclude(walked, size, leftover, blocks, starts, status + frame);
}

#if GROUP > 1

static inline bool looks_like_a_block(global const uchar *chunk, uint position, uint limit, uint longest)
{
    for (int link = 0; link < 3 && position < limit; link++) {
        const uint next = step_over(chunk, position, limit);
        if (next == STUCK || next - position - 5 >= longest)
            return false;
        position = next;
    }
    return true;
}

// Walks each frame's chain with a whole work-group. This is for frames of many blocks, since a GPU takes 0.2
// us for each step. It guesses the first length word in each of SEGMENTS stretches, and walks the stretches
// in parallel. A guess is used only if the walk of the previous stretch ends exactly there, so a wrong guess
// costs only time.
kernel __attribute__((reqd_work_group_size(WALKERS, 1, 1))) void
find_many_blocks(global const uchar *wire, global const ulong2 *payloads, global uint *starts,
                 global int *status, uint frame_bytes, uint blocks, uint block_bytes)
{
    local uint entry[SEGMENTS], blocks_before[SEGMENTS];
    local uint2 walked[SEGMENTS];
    const uint frame = get_group_id(0), lane = get_local_id(0), scouts = WALKERS / SEGMENTS;
    global const uchar *chunk = wire + payloads[frame].x;
    const uint size = payloads[frame].y, leftover = LEFTOVER(frame_bytes), limit = size - min(size, leftover);
    const uint stretch = limit / SEGMENTS + 1, segment = lane / scouts, stop = min(limit, (segment + 1) * stretch);
    const bool walks = lane % scouts == 0;
    starts += (size_t)frame * (blocks + 1);

    if (walks)
        entry[segment] = segment == 0 ? 0 : STUCK;
    barrier(CLK_LOCAL_MEM_FENCE);
    uint position = segment * stretch + lane % scouts, guess = STUCK;
    while (position < min(stop, min(guess, atomic_min(entry + segment, guess))))
        for (int i = 0; i < 8 && position < stop && guess == STUCK; i++, position += scouts)
            if (chunk[position] == 0 && looks_like_a_block(chunk, position, limit, block_bytes + block_bytes / 128 + 16))
                guess = position;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (walks)
        walked[segment] = walk(chunk, entry[segment], stop, limit, starts, 0);
    barrier(CLK_LOCAL_MEM_FENCE);

    if (lane == 0) {
        uint2 total = 0;
        for (uint s = 0; s < SEGMENTS; s++) {
            const uint2 part = entry[s] == total.x ? walked[s] : walk(chunk, total.x, min(limit, (s + 1) * stretch), limit, starts, 0);
            entry[s] = total.x;
            blocks_before[s] = total.y;
            total = (uint2)(part.x, total.y + part.y);
        }
        conclude(total, size, leftover, blocks, starts, status + frame);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (walks && blocks_before[segment] < blocks)
        walk(chunk, entry[segment], stop, limit, starts + blocks_before[segment], blocks - blocks_before[segment]);
}

#endif
