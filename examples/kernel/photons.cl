// Counts the pixels above a threshold, and sorts them into a histogram.
// One work-item runs for each pixel of each frame, and the outputs start at zero.

kernel void count_photons(BATCH, global uint *lit, global uint *histogram, float threshold, float bin_width,
                          uint bins)
{
    const Batch batch = OPEN_BATCH;
    const uint index = get_global_id(0), frame = get_global_id(1);

    const Pixel pixel = read_pixel(&batch, frame, index);
    if (!pixel.valid || pixel.value < threshold)
        return;
    const uint bin = min(convert_uint_sat((pixel.value - threshold) / bin_width), bins - 1);
    atomic_inc(&lit[frame]);
    atomic_inc(&histogram[frame * bins + bin]);
}
