// Copies one decoded frame of a batch aside, for the dashboard: the last one that is sound and, unless `least` is
// 0, in which at least that many spots were `found`. Without such a frame, `kept` stays as it is.
//
// Every work-group finds the frame for itself, and then copies its share of the frame's `vectors`.
kernel void keep_last(global const uint4 *restrict frames, global const int *restrict status,
                      global const int *found, int least, uint count, uint vectors, global uint4 *restrict kept)
{
    const uint lane = get_local_id(0), lanes = get_local_size(0);
    local int last;
    if (lane == 0)
        last = -1;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int frame = (int)count - 1 - (int)lane; frame >= 0; frame -= (int)lanes)
        if (status[frame] == 0 && (least == 0 || found[frame] >= least)) {
            atomic_max(&last, frame);
            break;
        }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (last < 0)
        return;

    global const uint4 *frame = frames + (size_t)last * vectors;
    const uint share = (vectors + get_num_groups(0) - 1) / get_num_groups(0);
    const uint first = get_group_id(0) * share, end = min(first + share, vectors);
    for (uint i = first + lane; i < end; i += lanes)
        kept[i] = frame[i];
}
