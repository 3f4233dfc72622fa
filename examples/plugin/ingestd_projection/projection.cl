// A work-item sums the valid pixels of one line of one frame: a row if ONTO_ROWS is 1, else a column.

kernel void project(BATCH, global float *profile)
{
    const Batch batch = OPEN_BATCH;
    const uint line = get_global_id(0), frame = get_global_id(1);
    const uint lines = ONTO_ROWS ? batch.rows : batch.columns;
    if (line >= lines)
        return;

    float2 sum = 0.0f;
    for (uint step = 0; step < batch.pixels / lines; step++) {
        const uint index = ONTO_ROWS ? line * batch.columns + step : step * batch.columns + line;
        const Pixel pixel = read_pixel(&batch, frame, index);
        if (pixel.valid)
            sum = add_compensated(sum, pixel.value);
    }
    profile[frame * lines + line] = sum.x + sum.y;
}
