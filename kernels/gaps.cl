// Finds a PILATUS's module gaps where they count as photons: whole rows or columns of -1 that are valid.
//
// A work-item looks at a few pixels along one row or column, and for most lines the first is enough.
// `found` must be zero at the launch.

#define SAMPLES 16

kernel void find_valid_gaps(BATCH, global uint *found)
{
    const Batch batch = OPEN_BATCH;
    const uint line = get_global_id(0), frame = get_global_id(1);
    if (line >= batch.rows + batch.columns)
        return;
    const bool is_row = line < batch.rows;
    const size_t first = is_row ? (size_t)line * batch.columns : line - batch.rows;
    const size_t length = is_row ? batch.columns : batch.rows, stride = is_row ? 1 : batch.columns;
    // In a shorter line, noise could be -1 throughout.
    if (length < SAMPLES / 2)
        return;
    bool counts = false;
    for (size_t sample = 0; sample < SAMPLES; sample++) {
        const Pixel pixel = read_pixel(&batch, frame, first + sample * (length - 1) / (SAMPLES - 1) * stride);
        if (pixel.raw != (raw_t)-1)
            return;
        counts |= pixel.valid;
    }
    if (counts)
        atomic_or(found + frame, 1u);
}
