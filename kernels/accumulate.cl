// Adds a batch to each pixel's running sum and maximum. Launched over (span of pixels, slice).
//
// Frames too small to fill a GPU are distributed over several slices, each with running images of its own,
// which the host merges. For large frames memory bandwidth is the limit, so an image is written only where it
// changes. That is why invalid values, which are rare, are counted instead of valid ones.
//
// A frame's slice follows from how many frames came before it in the series, and a float sum takes its frames
// one by one. The result is therefore the same, to the bit, wherever the batches are cut.
//
// Build constants:
//   SPAN        pixels for each work-item: 1 on a GPU; many on a CPU, whose compiler vectorises along them
//   SLICES      how many sets of running images there are
//   FOLD_EVERY  after how many frames of a slice a float sum's rounding error is added back into it

#if !EXACT

typedef float2 Sum, BatchSum;
typedef float Value;
#define VALUE_OF(pixel) (pixel).value
#define LOWEST (-INFINITY)

static inline BatchSum add_value(BatchSum sum, Value value)
{
    return add_compensated(sum, value);
}

static inline BatchSum begin_batch(global const Sum *sum)
{
    return *sum;
}

// Adds the residue (the accumulated rounding error) back into the sum. Over millions of frames it would
// otherwise grow, and get rounding errors of its own.
static inline BatchSum fold_residue(BatchSum sum)
{
    return isfinite(sum.x) ? add_compensated((float2)(sum.x, 0.0f), sum.y) : (float2)(sum.x, 0.0f);
}

static inline void end_batch(global Sum *sum, BatchSum batch_sum)
{
    *sum = batch_sum;
}

#else

typedef long Sum;
#if RAW_BYTES == 4
typedef long BatchSum;
#else
typedef int BatchSum;  // a batch has at most 32768 frames
#endif
typedef raw_t Value;
#define VALUE_OF(pixel) (pixel).raw
#define LOWEST RAW_MIN

static inline BatchSum add_value(BatchSum sum, Value value)
{
    return sum + value;
}

static inline BatchSum begin_batch(global const Sum *sum)
{
    return 0;
}

static inline void end_batch(global Sum *sum, BatchSum batch_sum)
{
    if (batch_sum != 0)
        *sum += batch_sum;
}

#endif

kernel void accumulate(BATCH, global Sum *restrict sums, global Value *restrict maxima,
                       global long *restrict invalid_counts, global long *restrict frame_counts,
                       uint frames_before)
{
    const Batch batch = OPEN_BATCH;
    const size_t first = get_global_id(0) * SPAN;
    if (first >= batch.pixels)
        return;
    const uint first_frame = get_global_id(1), slice = (frames_before + first_frame) % SLICES;
    const uint width = SPAN == 1 ? 1 : min((size_t)SPAN, batch.pixels - first);

    BatchSum sum[SPAN];
    Value largest[SPAN];
    ushort valid[SPAN];
    for (uint i = 0; i < width; i++) {
        sum[i] = begin_batch(sums + (size_t)slice * batch.pixels + first + i);
        largest[i] = LOWEST;
        valid[i] = 0;
    }
    uint sound_frames = 0;
#if SPAN == 1
#pragma unroll 4
#endif
    for (uint frame = first_frame; frame < batch.count; frame += SLICES) {
        // Corrupt frames are masked out, not skipped with a branch, so that a GPU can have the reads of
        // several frames in flight.
        const bool sound = frame_is_sound(&batch, frame);
        sound_frames += sound;
        for (size_t i = 0; i < width; i++) {
            const Pixel pixel = read_pixel(&batch, frame, first + i);
            const bool taken = pixel.valid & sound;
            const Value candidate = taken ? VALUE_OF(pixel) : LOWEST;
            sum[i] = add_value(sum[i], taken ? VALUE_OF(pixel) : 0);
            largest[i] = candidate > largest[i] ? candidate : largest[i];
            valid[i] += taken;
        }
#if !EXACT
        if ((frames_before + frame) / SLICES % FOLD_EVERY == FOLD_EVERY - 1)
            for (uint i = 0; i < width; i++)
                sum[i] = fold_residue(sum[i]);
#endif
    }

    for (uint i = 0; i < width; i++) {
        const size_t place = (size_t)slice * batch.pixels + first + i;
        if (largest[i] > maxima[place])
            maxima[place] = largest[i];
        end_batch(sums + place, sum[i]);
        if (valid[i] != sound_frames)
            invalid_counts[place] += sound_frames - valid[i];
    }
    if (first == 0)
        frame_counts[slice] += sound_frames;
}
