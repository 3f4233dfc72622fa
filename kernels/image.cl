// Copies or bins the frames that `selection` lists, each into one row of `images`. Launched over (output
// pixel, row).

kernel void copy_frames(BATCH, global const uint *selection, global raw_t *images)
{
    const Batch batch = OPEN_BATCH;
    const size_t index = get_global_id(0), row = get_global_id(1);
    if (index < batch.pixels)
        images[row * batch.pixels + index] = frame_pixels(&batch, selection[row])[index];
}

// The mean of the valid pixels in the square of `bin` x `bin` that begins at (top, left); NaN if there is none.
static inline float mean_of_square(const Batch *batch, uint frame, uint top, uint left, uint bin)
{
    float2 sum = 0.0f;
    uint valid = 0;
    for (uint y = top; y < min(top + bin, batch->rows); y++)
        for (uint x = left; x < min(left + bin, batch->columns); x++) {
            const Pixel pixel = read_pixel(batch, frame, y * batch->columns + x);
            sum = add_compensated(sum, pixel.valid ? pixel.value : 0.0f);
            valid += pixel.valid;
        }
    const float total = isfinite(sum.x) ? sum.x + sum.y : sum.x;
    return valid == 0 ? NAN : valid == 1 ? total : total / valid;
}

kernel void bin_frames(BATCH, global const uint *selection, global float *images, uint bin)
{
    const Batch batch = OPEN_BATCH;
    const uint across = (batch.columns + bin - 1) / bin, bins = across * ((batch.rows + bin - 1) / bin);
    const uint index = get_global_id(0);
    const size_t row = get_global_id(1);
    if (index < bins)
        images[row * bins + index] =
            mean_of_square(&batch, selection[row], index / across * bin, index % across * bin, bin);
}

// For the dashboard: a part of the batch's first frame, from the pixel (top, left) on. Launched over (column, row)
// of `image`, which has `across` columns.
kernel void bin_window(BATCH, global float *image, uint top, uint left, uint across, uint bin)
{
    const Batch batch = OPEN_BATCH;
    const uint column = get_global_id(0), row = get_global_id(1);
    if (column < across)
        image[row * across + column] = mean_of_square(&batch, 0, top + row * bin, left + column * bin, bin);
}
