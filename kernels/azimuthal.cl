// Applies pyFAI's sparse matrix, cut into tiles as ingestd/analyses/tiling.py describes.
//
// `sum_runs` loads a patch's part of the matrix once, and applies it to frame after frame. Each frame's
// tile is read row by row and corrected into fast memory, where scattered reads are cheap.
// `sum_bins` then adds up each bin's runs. The order of all sums is fixed by the matrix alone.
//
// Build constants:
//   GROUP                         work-items that share a patch, one segment each; 1 for the CPU form
//   TILE_COLUMNS, MAX_TILE_ROWS   bounds on a tile
//   PITCH                         floats from one row of a tile to the next

// Forbid implicit FMA. A compiler could fuse operations in one copy of a loop and not in another, and a
// frame's result would then depend on its place in the batch.
#pragma OPENCL FP_CONTRACT OFF

#define SEGMENT 16
#define PADDING (MAX_TILE_ROWS * PITCH)  // the offset of the entries that fill up a segment

typedef struct {
    uint origin;  // the index of the tile's first pixel
    uint rows, columns;
    uint first_run, end_run;
} Patch;

// A tile is stored as signals, NaN where invalid. With a dark, the variances need a second array.
// `sums` are (signal, normalisation, variance, 0).
#define RUN_PARAMETERS                                                                                  \
    global const Patch *restrict patches, global const uint *restrict run_starts,                       \
        global const ushort16 *restrict offsets, global const float16 *restrict weights,                \
        global const float16 *restrict norms, global float4 *restrict sums, const uint runs,            \
        const float least_variance, const float dark_variance, const uint frames_per_group

static inline float variance_with_dark(Pixel pixel, float least_variance, float dark_variance)
{
    const float dark = dark_variance * (pixel.counts - pixel.signal);
    return (pixel.counts > least_variance ? pixel.counts : least_variance) + (dark > 0.0f ? dark : 0.0f);
}

#if GROUP > 1

#define PIXELS_PER_LANE (MAX_TILE_ROWS * TILE_COLUMNS / GROUP)
#define EACH_ENTRY(step)                                                                                \
    step(s0) step(s1) step(s2) step(s3) step(s4) step(s5) step(s6) step(s7) step(s8) step(s9) step(sa)  \
        step(sb) step(sc) step(sd) step(se) step(sf)

static inline float4 add_entry(float4 sum, float signal, float variance, float weight, float norm)
{
    if (signal == signal) {
        sum.x = fma(weight, signal, sum.x);
        sum.y += norm;
        sum.z = fma(weight * variance, weight, sum.z);
    }
    return sum;
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void sum_runs(BATCH, RUN_PARAMETERS)
{
    const Batch batch = OPEN_BATCH;
    local float signals[PADDING + 1], variances[HAS_DARK ? PADDING + 1 : 1];
    local float4 segment_sums[GROUP];
    const Patch patch = patches[get_group_id(0)];
    const uint lane = get_local_id(0);
    const uint first_frame = get_group_id(1) * frames_per_group;
    const uint end_frame = min(first_frame + frames_per_group, batch.count);

    // Lanes beyond the tile's edge read the edge pixel again, so that the loop needs no branches.
    uint indices[PIXELS_PER_LANE];
    raw_t raw[PIXELS_PER_LANE];
#pragma unroll
    for (uint k = 0; k < PIXELS_PER_LANE; k++) {
        const uint row = (lane + k * GROUP) / TILE_COLUMNS, column = (lane + k * GROUP) % TILE_COLUMNS;
        indices[k] = patch.origin + min(row, patch.rows - 1) * batch.columns + min(column, patch.columns - 1);
        raw[k] = frame_pixels(&batch, first_frame)[indices[k]];
    }

    const uint first_segment = run_starts[patch.first_run], end_segment = run_starts[patch.end_run];
    const uint segment = min(first_segment + lane, end_segment - 1);
    const ushort16 offset = offsets[segment];
    const float16 weight = weights[segment], norm = norms[segment];
    const uint run = min(patch.first_run + lane, patch.end_run - 1);
    const uint run_begin = run_starts[run] - first_segment, run_end = run_starts[run + 1] - first_segment;
    if (lane == 0)
        signals[PADDING] = variances[HAS_DARK * PADDING] = NAN;

    for (uint frame = first_frame; frame < end_frame; frame++) {
#pragma unroll
        for (uint k = 0; k < PIXELS_PER_LANE; k++) {
            const uint at = (lane + k * GROUP) / TILE_COLUMNS * PITCH + (lane + k * GROUP) % TILE_COLUMNS;
            const Pixel pixel = correct_pixel(&batch, raw[k], indices[k]);
            signals[at] = pixel.valid ? pixel.signal : NAN;
            if (HAS_DARK)
                variances[at] = variance_with_dark(pixel, least_variance, dark_variance);
        }
        // Prefetch the next frame's pixels while this frame is summed.
        global const raw_t *next = frame_pixels(&batch, min(frame + 1, end_frame - 1));
#pragma unroll
        for (uint k = 0; k < PIXELS_PER_LANE; k++)
            raw[k] = next[indices[k]];
        barrier(CLK_LOCAL_MEM_FENCE);

        if (first_segment + lane < end_segment) {
            float4 sum = 0.0f;
#define ADD(s)                                                                                          \
    sum = add_entry(sum, signals[offset.s],                                                             \
                    HAS_DARK ? variances[offset.s] : fmax(signals[offset.s], least_variance), weight.s, norm.s);
            EACH_ENTRY(ADD)
            segment_sums[lane] = sum;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        if (patch.first_run + lane < patch.end_run) {
            float4 sum = 0.0f;
            for (uint i = run_begin; i < run_end; i++)
                sum += segment_sums[i];
            sums[(size_t)frame * runs + run] = sum;
        }
    }
}

#else

// `volatile` keeps the loads scalar: on many x86 processors a gather instruction takes twice as long.
static inline float16 gather(const volatile float *tile, global const ushort *at)
{
    return (float16)(tile[at[0]], tile[at[1]], tile[at[2]], tile[at[3]], tile[at[4]], tile[at[5]], tile[at[6]],
                     tile[at[7]], tile[at[8]], tile[at[9]], tile[at[10]], tile[at[11]], tile[at[12]],
                     tile[at[13]], tile[at[14]], tile[at[15]]);
}

static inline float add_across(float16 terms)
{
    const float8 eight = terms.lo + terms.hi;
    const float4 four = eight.lo + eight.hi;
    const float2 two = four.lo + four.hi;
    return two.x + two.y;
}

static inline void correct_row(const Batch *batch, uint frame, size_t first, size_t columns,
                               float least_variance, float dark_variance, float *signals, float *variances)
{
    for (size_t column = 0; column < columns; column++) {
        const Pixel pixel = read_pixel(batch, frame, first + column);
        signals[column] = pixel.valid ? pixel.signal : NAN;
        if (HAS_DARK)
            variances[column] = variance_with_dark(pixel, least_variance, dark_variance);
    }
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void sum_runs(BATCH, RUN_PARAMETERS)
{
    const Batch batch = OPEN_BATCH;
    float signals[PADDING + 1], variances[PADDING + 1];
    const Patch patch = patches[get_group_id(0)];
    const uint first_frame = get_group_id(1) * frames_per_group;
    const uint end_frame = min(first_frame + frames_per_group, batch.count);
    const float16 least = least_variance, zero = 0.0f;
    signals[PADDING] = variances[PADDING] = NAN;

    for (uint frame = first_frame; frame < end_frame; frame++) {
        for (uint row = 0; row < patch.rows; row++)
            correct_row(&batch, frame, patch.origin + row * batch.columns, patch.columns, least_variance,
                        dark_variance, signals + row * PITCH, variances + row * PITCH);
        for (uint run = patch.first_run; run < patch.end_run; run++) {
            float16 signal = 0.0f, norm = 0.0f, variance = 0.0f;
            for (size_t segment = run_starts[run]; segment < run_starts[run + 1]; segment++) {
                global const ushort *at = (global const ushort *)(offsets + segment);
                const float16 value = gather(signals, at), weight = weights[segment];
                const float16 spread = HAS_DARK ? gather(variances, at) : value > least ? value : least;
                const int16 valid = value == value;
                signal += valid ? weight * value : zero;
                norm += valid ? norms[segment] : zero;
                variance += valid ? weight * weight * spread : zero;
            }
            sums[(size_t)frame * runs + run] =
                (float4)(add_across(signal), add_across(norm), add_across(variance), 0.0f);
        }
    }
}

#endif

// A GPU's division may be 2.5 ulp off, which would show a flat image as 0.99999994.
static inline float rounded_quotient(float dividend, float divisor)
{
    const float rough = dividend / divisor;
    const float refined = rough + fma(-rough, divisor, dividend) / divisor;
    return isfinite(refined) ? refined : rough;
}

// Adds up each bin's runs into intensity and sigma. `team` work-items share a bin: a power of two, at most
// GROUP. `bin_sums` may be null. Otherwise it gets rows of signal, variance and normalisation for each frame, with
// zeros in an empty bin.
kernel void sum_bins(BATCH, global const uint *restrict bin_starts, global const uint *restrict bin_runs,
                     global const float4 *restrict sums, global float *restrict intensity,
                     global float *restrict sigma, global float *restrict bin_sums, const uint runs,
                     const uint bins, const uint team)
{
    const uint bin = get_global_id(0) / team, member = get_global_id(0) & (team - 1);
    const size_t frame = get_global_id(1);
    const uint end = bin_starts[min(bin + 1, bins)];
    // The steps of add_compensated, on the three sums at once, which a CPU does as one vector.
    float4 sum = 0.0f, error = 0.0f;
    for (uint i = bin_starts[min(bin, bins)] + member; i < end; i += team) {
        const float4 run = sums[frame * runs + bin_runs[i]];
        const float4 total = sum + run, taken = total - sum;
        error += (sum - (total - taken)) + (run - taken);
        sum = total;
    }
    // The rounding error of an infinite sum is NaN, and must not be added to it.
    sum += error == error ? error : (float4)0.0f;
    sum.w = 0.0f;  // unused, so a GPU's compiler can leave out the steps for it
#if GROUP > 1
    local float4 shared[GROUP];
    const uint lane = get_local_id(0);
    shared[lane] = sum;
    for (uint width = team / 2; width > 0; width /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (member < width)
            shared[lane] = sum = sum + shared[lane + width];
    }
#endif
    if (member == 0 && bin < bins) {
        intensity[frame * bins + bin] = sum.y > 0.0f ? rounded_quotient(sum.x, sum.y) : NAN;
        sigma[frame * bins + bin] = sum.y > 0.0f ? sqrt(sum.z) / sum.y : NAN;
        if (bin_sums) {
            global float *own = bin_sums + 3 * frame * bins + bin;
            own[0] = sum.y > 0.0f ? sum.x : 0.0f;
            own[bins] = sum.y > 0.0f ? sum.z : 0.0f;
            own[2 * bins] = sum.y > 0.0f ? sum.y : 0.0f;
        }
    }
}
