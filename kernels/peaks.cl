// Bragg spots, in four steps: clip_rings, find_spots, keep_strongest, measure_spots.
// docs/reference/peaks.md has the method.
//
// Spots are appended in whatever order work-items reach them. To make the result deterministic, each spot has
// a unique key (its SNR, then its pixel index), which alone decides whether it is kept and where it is
// listed.
//
// Build constants:
//   RING_GROUP  work-items that share a ring; 1 or a multiple of 8
//   CHUNKS      each of those work-items holds 8 * CHUNKS pixels of the ring's sample
//   LIST_GROUP  work-items that share a frame's list
//   STEPS       how many times a work-item of find_spots screens 8 pixels

#define MIN_BACKGROUND_PIXELS 16

// Functions that take a Batch must be inlined. In a real call the Batch would have to live in memory, and
// Oclgrind rejects the code that results.
#define FLATTENED __attribute__((always_inline, flatten))

#define PASTE(a, b) a##b
#define EIGHT_OF(type) PASTE(type, 8)

typedef struct {
    float noise_floor, clip, pixel_snr, snr;
    uint clip_cycles, min_pixels;
    int radius;
    uint rings;     // the last has no sample, and holds the pixels that are left out
    uint capacity;  // the most spots that a frame can possibly have
    uint max_peaks;
} Settings;

// One frame's background. All of it is NaN for a ring with too few valid pixels.
typedef struct {
    global const ushort *ring_of;
    global const float2 *moments;  // mean and variance
    global const float *thresholds;
} Background;

typedef struct {
    bool usable, strong;
    float value, excess, variance;
} Neighbour;

static inline float sum8(float8 terms)
{
    const float4 halved = terms.lo + terms.hi;
    return (halved.x + halved.y) + (halved.z + halved.w);
}

// Every work-item adds the same terms in the same order, so all get the same bits.
static inline float sum_over_ring(float8 terms, local float *shared)
{
#if RING_GROUP > 1
    barrier(CLK_LOCAL_MEM_FENCE);
    shared[get_local_id(0)] = sum8(terms);
    barrier(CLK_LOCAL_MEM_FENCE);
    terms = 0.0f;
#pragma unroll
    for (int i = 0; i < RING_GROUP / 8; i++)
        terms += ((local const float8 *)shared)[i];
#endif
    return sum8(terms);
}

FLATTENED
static inline float sampled_value(const Batch *batch, uint frame, global const uint *sample, uint at, uint size)
{
    // No branch, so that all of a work-item's reads are in flight together. `samples` has a spare entry at
    // its end, so reading sample[size] is safe.
    const uint index = sample[min(at, size)];
    const Pixel pixel = correct_pixel(batch, frame_pixels(batch, frame)[index], index);
    return ((at < size) & pixel.valid & (fabs(pixel.value) < INFINITY)) ? pixel.value : NAN;
}

// Computes each ring's sigma-clipped mean and variance. The ring's sample is read once and clipped in
// registers, where NaN marks a rejected value.
kernel __attribute__((reqd_work_group_size(RING_GROUP, 1, 1))) void clip_rings(
    BATCH, constant Settings *settings, global const uint *restrict samples, global const uint *restrict starts,
    global float2 *restrict moments, global float *restrict thresholds, global uint *restrict found)
{
    const Batch batch = OPEN_BATCH;
    const uint ring = get_group_id(0), frame = get_group_id(1), lane = get_local_id(0);
    const uint size = starts[ring + 1] - starts[ring];
    global const uint *sample = samples + starts[ring];
    local float8 shared_vectors[(RING_GROUP + 7) / 8];
    local float *shared = (local float *)shared_vectors;

    float8 values[CHUNKS];
#if RING_GROUP > 1
#define EACH_CHUNK _Pragma("unroll") for (uint chunk = 0; chunk < CHUNKS; chunk++)
#else
#define EACH_CHUNK for (uint chunk = 0; 8 * chunk < size; chunk++)
#endif
#define VALUE(i) sampled_value(&batch, frame, sample, (8 * chunk + i) * RING_GROUP + lane, size)
    EACH_CHUNK values[chunk] =
        (float8)(VALUE(0), VALUE(1), VALUE(2), VALUE(3), VALUE(4), VALUE(5), VALUE(6), VALUE(7));

    float count = -1.0f, mean = 0.0f, variance = INFINITY;
    for (uint cycle = 0; cycle <= settings->clip_cycles; cycle++) {
        const float limit = settings->clip * settings->clip * variance;
        float8 counts = 0.0f, sums = 0.0f, squares = 0.0f;
        EACH_CHUNK {
            const float8 deviation = values[chunk] - mean;
            const int8 kept = deviation * deviation <= limit;
            values[chunk] = select((float8)NAN, values[chunk], kept);
            counts += select((float8)0.0f, (float8)1.0f, kept);
            sums += select((float8)0.0f, values[chunk], kept);
        }
        const float remaining = sum_over_ring(counts, shared);
        if (remaining == count)
            break;
        count = remaining;
        mean = sum_over_ring(sums, shared) / count;
        // Take the variance about the new mean, in a second pass. A one-pass formula would lose precision to
        // cancellation once a bright spot has been clipped.
        EACH_CHUNK {
            const float8 deviation = values[chunk] - mean;
            squares += select(deviation * deviation, (float8)0.0f, isnan(deviation));
        }
        variance = sum_over_ring(squares, shared) / count + settings->noise_floor * settings->noise_floor;
    }

    if (lane == 0) {
        if (count < MIN_BACKGROUND_PIXELS)
            mean = variance = NAN;
        moments[frame * settings->rings + ring] = (float2)(mean, variance);
        thresholds[frame * settings->rings + ring] = mean + settings->pixel_snr * sqrt(variance);
        if (ring == 0)
            found[frame] = 0;
    }
}

FLATTENED
static inline Neighbour neighbour(const Batch *batch, const Background *background, uint frame, int row, int column)
{
    const bool inside = ((uint)row < batch->rows) & ((uint)column < batch->columns);
    const uint index = inside ? row * batch->columns + column : 0, ring = background->ring_of[index];
    const Pixel pixel = correct_pixel(batch, frame_pixels(batch, frame)[index], index);
    const float2 moments = background->moments[ring];
    const float excess = pixel.value - moments.x;
    const bool usable = inside & pixel.valid & (fabs(excess) < INFINITY);
    return (Neighbour){usable, usable & (pixel.value > background->thresholds[ring]), pixel.value,
                       usable ? excess : 0.0f, usable ? moments.y : 0.0f};
}

// The signal-to-noise ratio of the spot that has its maximum at this pixel, or 0 if there is none.
FLATTENED
static inline float spot_snr(const Batch *batch, const Background *background, constant Settings *settings,
                             uint frame, uint index)
{
    const int row = index / batch->columns, column = index % batch->columns;
    float excess = 0.0f, variance = 0.0f;
#pragma unroll
    for (int i = 0; i < 9; i++) {
        const Neighbour other = neighbour(batch, background, frame, row + i / 3 - 1, column + i % 3 - 1);
        excess += other.excess;
        variance += other.variance;
    }
    const float snr = excess / sqrt(variance);
    if (!(snr >= settings->snr))
        return 0.0f;
    const Neighbour center = neighbour(batch, background, frame, row, column);
    bool highest = center.strong;
    uint strong = 0;
    for (int down = -settings->radius; highest && down <= settings->radius; down++)
        for (int across = -settings->radius; across <= settings->radius; across++) {
            const Neighbour other = neighbour(batch, background, frame, row + down, column + across);
            // Of equal pixels the first counts, so that a plateau is one spot.
            const bool earlier = down < 0 || (down == 0 && across < 0);
            highest &= !(other.strong & (earlier ? other.value >= center.value : other.value > center.value));
            strong += other.strong;
        }
    return highest && strong >= settings->min_pixels ? snr : 0.0f;
}

// A bit for each of 8 pixels that may be strong. The mask is not read: spot_snr applies the whole rule.
FLATTENED
static inline uint screen(const Batch *batch, const Background *background, uint frame, uint octet)
{
    // Frames and ring_of are aligned and padded, so these are single wide reads.
    const EIGHT_OF(raw_t) raw = ((global const EIGHT_OF(raw_t) *)frame_pixels(batch, frame))[octet];
    const ushort8 ring = ((global const ushort8 *)background->ring_of)[octet];
#define BIT(i)                                                                                              \
    (((correct_pixel(batch, raw.s##i, min(8 * octet + i, batch->pixels - 1)).value >                        \
       background->thresholds[ring.s##i]) & (raw.s##i <= batch->high)) << i)
    return BIT(0) | BIT(1) | BIT(2) | BIT(3) | BIT(4) | BIT(5) | BIT(6) | BIT(7);
}

// Appends a key for each spot to `keys`. This is the only kernel that reads the whole frame.
kernel void find_spots(BATCH, constant Settings *settings, global const ushort *restrict ring_of,
                       global const float2 *restrict moments, global const float *restrict thresholds,
                       global uint *restrict found, global ulong *restrict keys)
{
    const Batch batch = OPEN_BATCH;
    const uint frame = get_global_id(1), width = get_local_size(0), octets = (batch.pixels + 7) / 8;
    const uint first = get_group_id(0) * width * STEPS + get_local_id(0);
    if (!frame_is_sound(&batch, frame))
        return;
    const Background background = {ring_of, moments + frame * settings->rings, thresholds + frame * settings->rings};

    uint candidates = 0;
#pragma unroll
    for (uint step = 0; step < STEPS; step++) {
        const uint octet = first + step * width;
        const uint bits = screen(&batch, &background, frame, min(octet, octets - 1));
        candidates |= (octet < octets ? bits : 0) << (8 * step);
    }
    while (candidates) {
        const uint bit = 31 - clz(candidates), index = 8 * (first + bit / 8 * width) + bit % 8;
        candidates ^= 1u << bit;
        const float snr = spot_snr(&batch, &background, settings, frame, index);
        // The bits of positive floats sort like the floats, so the keys sort by SNR.
        if (snr > 0.0f)
            keys[(size_t)frame * settings->capacity + atomic_inc(found + frame)] = upsample(as_uint(snr), ~index);
    }
}

// Copies the max_peaks highest keys to `kept`, in any order. If there are more keys than that, a binary
// search over the key's bits first finds the lowest key to keep.
kernel __attribute__((reqd_work_group_size(LIST_GROUP, 1, 1))) void keep_strongest(
    BATCH, constant Settings *settings, global const uint *restrict found, global const ulong *restrict keys,
    global ulong *restrict kept)
{
    const uint frame = get_group_id(1), lane = get_local_id(0), total = found[frame];
    keys += (size_t)frame * settings->capacity;
    kept += (size_t)frame * settings->max_peaks;
    local uint tallies[64];
    for (uint i = lane; i < 64; i += LIST_GROUP)
        tallies[i] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);

    ulong lowest = 0;
    for (int bit = total > settings->max_peaks ? 62 : -1; bit >= 0; bit--) {
        const ulong trial = lowest | 1ul << bit;
        uint above = 0;
        for (uint i = lane; i < total; i += LIST_GROUP)
            above += keys[i] >= trial;
        atomic_add(tallies + bit, above);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (tallies[bit] >= settings->max_peaks)
            lowest = trial;
    }
    for (uint i = lane; i < total; i += LIST_GROUP)
        if (keys[i] >= lowest)
            kept[atomic_inc(tallies + 63)] = keys[i];
}

// Writes (row, column, intensity, snr) for each kept spot, the highest key first.
kernel void measure_spots(BATCH, constant Settings *settings, global const ushort *restrict ring_of,
                          global const float2 *restrict moments, global const float *restrict thresholds,
                          global const uint *restrict found, global const ulong *restrict kept,
                          global float4 *restrict spots)
{
    const Batch batch = OPEN_BATCH;
    const uint frame = get_global_id(1), count = min(found[frame], settings->max_peaks);
    if (get_global_id(0) >= count)
        return;
    const Background background = {ring_of, moments + frame * settings->rings, thresholds + frame * settings->rings};
    kept += (size_t)frame * settings->max_peaks;
    const ulong key = kept[get_global_id(0)];
    uint rank = 0;
    for (uint i = 0; i < count; i++)
        rank += kept[i] > key;

    const uint index = ~(uint)key;
    const int row = index / batch.columns, column = index % batch.columns;
    float intensity = 0.0f, weight = 0.0f;
    float2 moment = 0.0f;
    for (int down = -settings->radius; down <= settings->radius; down++)
        for (int across = -settings->radius; across <= settings->radius; across++) {
            const float excess = neighbour(&batch, &background, frame, row + down, column + across).excess;
            intensity += excess;
            // Negative weights could put the centroid outside the window.
            weight += fmax(excess, 0.0f);
            moment += fmax(excess, 0.0f) * (float2)((float)down, (float)across);
        }
    spots[(size_t)frame * settings->max_peaks + rank] =
        (float4)(row + moment.x / weight, column + moment.y / weight, intensity, as_float((uint)(key >> 32)));
}
