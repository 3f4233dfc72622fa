// Copies uncompressed payloads, which lie at any alignment, into frames that lie `stride` bytes apart.
//
// Build constants:
//   GROUP  work-items that share a tile
//   TILE   bytes in a tile; a multiple of 16

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
copy_payloads(global const uchar *wire, global const ulong2 *payloads, global int *status, global uchar *frames,
              uint frame_bytes, uint stride)
{
    const uint frame = get_group_id(1), lane = get_local_id(0);
    const uint begin = get_group_id(0) * TILE, end = min(begin + TILE, frame_bytes);
    global const uchar *in = wire + payloads[frame].x;
    global uchar *out = frames + (size_t)frame * stride;
    // A size of 0 stands for a frame that the host failed to decode.
    if (begin == 0 && lane == 0)
        status[frame] = payloads[frame].y != frame_bytes;
    if (payloads[frame].y != frame_bytes)
        return;
#if GROUP == 1
    for (uint i = begin; i < end; i++)
        out[i] = in[i];
#else
    for (uint i = begin / 4 + lane; i < end / 4; i += GROUP)
        ((global uchar4 *)out)[i] = vload4(i, in);
    if (lane < end % 4)
        out[end - 1 - lane] = in[end - 1 - lane];
#endif
}

// Swaps the bytes of big-endian pixels of 2 or 4 bytes, in place. `stride` is a multiple of 4, so swapping
// whole words never reaches into the next frame.
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
swap_bytes(global uchar4 *frames, uint frame_bytes, uint stride, uint pixel_bytes)
{
    const uint begin = get_group_id(0) * TILE, end = min(begin + TILE, frame_bytes);
    global uchar4 *words = frames + get_group_id(1) * (stride / 4);
    for (uint i = begin / 4 + get_local_id(0); i < (end + 3) / 4; i += GROUP)
        words[i] = pixel_bytes == 2 ? words[i].yxwz : words[i].wzyx;
}
