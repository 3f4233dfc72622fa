// Copies the corrected pixels of `xpcs`'s regions into a ring of frames, where they wait to be put in order.
//
// A work-group has one block of pixels, from starts[block] to starts[block + 1]. The ring holds one block after
// the other, each as `ring_frames` rows. An invalid pixel is stored as NaN.

#define PADDING 0xffffffffu

// `places` has, for each frame of the batch, its number and its row in the ring, or a negative row to skip it.
// `stamps` says what each row holds: the number of a sound frame, plus one.
kernel void store_frames(BATCH, global const uint *restrict starts, global const uint *restrict pixel_indices,
                         global const long2 *restrict places, global float *restrict ring,
                         global ulong *restrict stamps, const uint ring_frames, const uint first, const uint end)
{
    const Batch batch = OPEN_BATCH;
    const uint start = starts[get_group_id(0)], size = starts[get_group_id(0) + 1] - start;
    const uint lane = get_local_id(0);
    if (lane >= size)
        return;
    const uint index = pixel_indices[start + lane];
    global float *column = ring + (size_t)start * ring_frames + lane;
    for (uint frame = first + get_global_id(1); frame < end; frame += get_global_size(1)) {
        const long2 place = places[frame];
        if (place.y < 0 || !frame_is_sound(&batch, frame))
            continue;
        const Pixel pixel = read_pixel(&batch, frame, index == PADDING ? 0 : index);
        column[place.y * size] = pixel.valid && index != PADDING ? pixel.value : NAN;
        if (get_global_id(0) == 0)
            stamps[place.y] = (ulong)place.x + 1;
    }
}
