// What every analysis shares: a batch of decoded frames, and how a pixel is checked and corrected.
//
// A kernel's first parameter is BATCH. Its body begins with `const Batch batch = OPEN_BATCH;`.
//
// Build constants:
//   raw_t         the pixel type
//   EXACT         1 for integer pixels without dark, flat or gain
//   HAS_DARK, HAS_FLAT, HAS_GAIN, HIGH_GAIN
//   PARALLEL_FORM 1 on a GPU
//   FLAG_VALUES   how many single values are invalid, besides those outside the valid range

// `validity` has RULE_BYTES for the raw_t values of validity.py's Rule, and then a mask byte a pixel.
#define RULE_BYTES 256
#define RULE_OVERLOAD 62

#define BATCH                                                                                    \
    global const raw_t *restrict batch_frames, global const int *restrict batch_status,          \
        global const uchar *restrict batch_validity, global const float *restrict batch_maps,    \
        const uint batch_rows, const uint batch_columns, const uint batch_stride, const uint batch_count

#define OPEN_BATCH                                                                                 \
    open_batch(batch_frames, batch_status, batch_validity, batch_maps, batch_rows, batch_columns, \
               batch_stride, batch_count)

typedef struct {
    uint count;  // frames
    uint rows, columns, pixels;
    global const raw_t *frames;
    global const int *status;
    global const uchar *masked;
    global const float *maps;  // planes of `pixels`: dark, flat, three pedestals, three gains, as present
    uint stride;
    raw_t overload, error, low, high, flags[FLAG_VALUES + 1];
} Batch;

typedef struct {
    bool valid;    // if not, the rest means nothing, and may be NaN
    raw_t raw;     // as the detector sent it
    float counts;  // after gain conversion
    float signal;  // counts - dark
    float flat;    // 1 without a flat field
    float value;   // signal / flat
} Pixel;

static inline Batch open_batch(global const raw_t *frames, global const int *status, global const uchar *validity,
                        global const float *maps, uint rows, uint columns, uint stride, uint count)
{
    global const raw_t *rule = (global const raw_t *)validity;
    Batch batch = {count, rows, columns, rows * columns, frames, status, validity + RULE_BYTES, maps, stride,
                   rule[RULE_OVERLOAD], rule[RULE_OVERLOAD + 1], rule[0], rule[1]};
#pragma unroll
    for (int i = 0; i < FLAG_VALUES; i++)
        batch.flags[i] = rule[2 + i];
    return batch;
}

// False for a frame that did not decode. Its pixels are safe to read, and its output row is discarded.
static inline bool frame_is_sound(const Batch *batch, uint frame)
{
    return batch->status[frame] == 0;
}

static inline global const raw_t *frame_pixels(const Batch *batch, uint frame)
{
    return batch->frames + (size_t)frame * batch->stride;
}

// Checks and corrects a `raw` value that the kernel has loaded itself. `index` is row * columns + column.
static inline Pixel correct_pixel(const Batch *batch, raw_t raw, size_t index)
{
    global const float *map = batch->maps + index;
    const size_t plane = batch->pixels;
    Pixel pixel;
    pixel.raw = raw;
    // No branches, so that a CPU's compiler can do many pixels at once. NaN fails the comparisons.
    int valid = (batch->masked[index] == 0) & (raw >= batch->low) & (raw <= batch->high);
#pragma unroll
    for (int i = 0; i < FLAG_VALUES; i++)
        valid &= raw != batch->flags[i];
#if HAS_GAIN
    // A JUNGFRAU word has a gain stage code (0, 1 or 3) above a 14-bit ADC value. The words that are made
    // invalid below are the detector's error marks.
    const uint code = raw >> 14;
    global const float *pedestal = map + (HAS_DARK + HAS_FLAT) * plane, *gain = pedestal + 3 * plane;
#if PARALLEL_FORM
    const size_t stage = min(code, 2u) * plane;
    pixel.counts = ((float)(raw & 0x3fff) - pedestal[stage]) / gain[stage];
#else
    // Read all three stages and then select. That is three times the loads, but a CPU's compiler cannot
    // vectorise a load whose address depends on the pixel.
    const float p0 = pedestal[0], p1 = pedestal[plane], p2 = pedestal[2 * plane];
    const float g0 = gain[0], g1 = gain[plane], g2 = gain[2 * plane];
    pixel.counts = ((float)(raw & 0x3fff) - (code == 0 ? p0 : code == 1 ? p1 : p2)) /
                   (code == 0 ? g0 : code == 1 ? g1 : g2);
#endif
    valid &= (code != 2) & (raw != 0xffff) & (raw != 0xc000) & (raw != 0x4000) & !(HIGH_GAIN && raw == 0x3fff);
    valid &= (pixel.counts < INFINITY) & (pixel.counts > -INFINITY);
#else
    pixel.counts = raw;
#endif
    pixel.signal = HAS_DARK ? pixel.counts - map[0] : pixel.counts;
    pixel.flat = HAS_FLAT ? map[HAS_DARK * plane] : 1.0f;
    pixel.value = HAS_FLAT ? pixel.signal / pixel.flat : pixel.signal;
    pixel.valid = valid;
    return pixel;
}

// Whether an unmasked pixel has had more signal than the detector can measure.
static inline int is_overload(const Batch *batch, raw_t raw, size_t index)
{
#if HAS_GAIN
    const int is_over = (raw == 0xc000) | (HIGH_GAIN && raw == 0x3fff);
#else
    const int is_over = (raw >= batch->overload) & (raw != batch->error);
#endif
    return is_over & (batch->masked[index] == 0);
}

static inline Pixel read_pixel(const Batch *batch, uint frame, size_t index)
{
    return correct_pixel(batch, frame_pixels(batch, frame)[index], index);
}

// Adds a term to a compensated sum: the sum in .x, and its accumulated rounding error in .y. A plain float32
// sum would be off by 1e-5 after dark subtraction.
static inline float2 add_compensated(float2 sum, float term)
{
    const float total = sum.x + term, taken = total - sum.x;
    return (float2)(total, sum.y + ((sum.x - (total - taken)) + (term - taken)));
}

static inline float2 merge_compensated(float2 a, float2 b)
{
    return add_compensated((float2)(a.x, a.y + b.y), b.x);
}
