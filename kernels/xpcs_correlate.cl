// Multi-tau correlation of consecutive frames from the ring that xpcs_store.cl fills.
//
// A sample of level n stands for 2^n frames of one pixel. It is a value, which is their mean with zero for the
// invalid ones, and a weight, which is the share of valid ones. Products of two samples are then sums over
// exactly the valid pairs of frames. Four are summed for each lag:
//   value * earlier value, weight * earlier value, value * earlier weight, weight * earlier weight
//
// A work-group has one block of pixels, and goes through the levels in turn. Each array holds one block after
// the other, as rows of the block's size, so neighbouring work-items read neighbouring addresses.
//
// Build constants:
//   BUFFERS, LEVELS
//   BLOCK         the most pixels in a block
//   WIDTH         pixels for each work-item: 1, or 8 on a CPU. It divides every block's size.
//   CHUNK         the most frames that one launch reads from the ring

#if WIDTH == 1
typedef float lanes_t;
#define SUM_OF_LANES(v) (v)
#else
typedef float8 lanes_t;
#define SUM_OF_LANES(v) ((((v).s0 + (v).s1) + ((v).s2 + (v).s3)) + (((v).s4 + (v).s5) + ((v).s6 + (v).s7)))
#endif

#define GROUP (BLOCK / WIDTH)
#define PRODUCTS 4
#define LAGS_AT_ONCE 8
// The odd row length keeps work-items that each read a row in different banks of local memory.
#define PITCH (GROUP + 1)
#define HALVED_ROWS (CHUNK / 2 + 1)

// One work-item's pixels in each array. Rows are `pitch` apart. A sample takes two: its value and its weight.
typedef struct {
    bool is_used;
    uint pitch;
    global const lanes_t *ring;
    global lanes_t *history;  // the last BUFFERS samples of each level, the newest first
    global lanes_t *halved;   // the samples that one level passes to the next
    global const ulong *stamps;
    uint ring_frames, first_row;
    ulong first_stamp;
} Column;

// A total is a pair of floats with about 48 bits between them, since not every device has doubles.
static inline float2 add_to_total(float2 total, float term)
{
    const float sum = total.x + term, taken = sum - total.x;
    const float error = total.y + ((total.x - (sum - taken)) + (term - taken));
    const float high = sum + error;
    return (float2)(high, error - (high - sum));
}

// Takes the `count` samples from number `begin` on. Those after the first `filled` are empty.
// `is_first` must be a constant, so that the arrays here stay in registers.
static inline __attribute__((always_inline)) void correlate_level(
    const Column *column, const bool is_first, const uint level, const ulong begin, const ulong count,
    const uint filled, local float *shared, global float2 *totals)
{
    const int least_lag = is_first ? 0 : BUFFERS / 2;
    const uint pitch = column->pitch;
    lanes_t values[BUFFERS], weights[BUFFERS], sums[BUFFERS][PRODUCTS];
#pragma unroll
    for (int lag = 0; lag < BUFFERS; lag++)
        values[lag] = weights[lag] = sums[lag][0] = sums[lag][1] = sums[lag][2] = sums[lag][3] = 0.0f;

    if (column->is_used) {
        global lanes_t *history = column->history + level * 2 * BUFFERS * pitch;
        // Before a level's first sample, the history still holds that of an earlier series.
        if (begin > 0) {
#pragma unroll
            for (int lag = 0; lag < BUFFERS; lag++) {
                values[lag] = history[2 * lag * pitch];
                weights[lag] = history[(2 * lag + 1) * pitch];
            }
        }
        // After BUFFERS empty samples nothing changes any more, so a gap of any length takes one short launch.
        const uint steps = min(count, (ulong)(filled + BUFFERS)), odd = begin & 1;
        uint row = column->first_row;
        for (uint step = 0; step < steps; step++) {
            lanes_t value = 0.0f, weight = 0.0f;
            if (step < filled && is_first) {
                const lanes_t stored = column->ring[(size_t)row * pitch];
                if (column->stamps[row] == column->first_stamp + step) {
                    value = select(stored, (lanes_t)0.0f, isnan(stored));
                    weight = select((lanes_t)1.0f, (lanes_t)0.0f, isnan(stored));
                }
                row = row + 1 == column->ring_frames ? 0 : row + 1;
            } else if (step < filled) {
                value = column->halved[2 * step * pitch];
                weight = column->halved[(2 * step + 1) * pitch];
            }
            // This overwrites only samples that have been read.
            if (((step + odd) & 1) && step / 2 <= filled / 2) {
                column->halved[step / 2 * 2 * pitch] = 0.5f * (values[0] + value);
                column->halved[(step / 2 * 2 + 1) * pitch] = 0.5f * (weights[0] + weight);
            }
#pragma unroll
            for (int lag = BUFFERS - 1; lag > 0; lag--) {
                values[lag] = values[lag - 1];
                weights[lag] = weights[lag - 1];
            }
            values[0] = value;
            weights[0] = weight;
#pragma unroll
            for (int lag = 0; lag < BUFFERS; lag++) {
                if (lag >= least_lag) {
                    sums[lag][0] += value * values[lag];
                    sums[lag][1] += weight * values[lag];
                    sums[lag][2] += value * weights[lag];
                    sums[lag][3] += weight * weights[lag];
                }
            }
        }
#pragma unroll
        for (int lag = 0; lag < BUFFERS; lag++) {
            history[2 * lag * pitch] = values[lag];
            history[(2 * lag + 1) * pitch] = weights[lag];
        }
    }

    // Each sum gets a row of local memory, which one work-item adds to the block's total.
    const uint item = get_local_id(0);
#pragma unroll
    for (int base = 0; base < BUFFERS; base += LAGS_AT_ONCE) {
#pragma unroll
        for (int at = 0; at < LAGS_AT_ONCE * PRODUCTS; at++) {
            const int lag = base + at / PRODUCTS;
            if (lag >= least_lag && lag < BUFFERS)
                shared[at * PITCH + item] = SUM_OF_LANES(sums[lag][at % PRODUCTS]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int at = item; at < LAGS_AT_ONCE * PRODUCTS; at += GROUP) {
            const int lag = base + at / PRODUCTS;
            if (lag >= least_lag && lag < BUFFERS) {
                const size_t lag_row = level * (BUFFERS / 2) + lag;
                global float2 *total =
                    totals + (lag_row * get_num_groups(0) + get_group_id(0)) * PRODUCTS + at % PRODUCTS;
                float2 sum = *total;
                for (int other = 0; other < GROUP; other += 4) {
                    local const float *four = shared + at * PITCH + other;
                    sum = add_to_total(sum, (four[0] + four[1]) + (four[2] + four[3]));
                }
                *total = sum;
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}

// Takes the frames from `begin` to `end`, counted from the series' first. Only the first `filled` of them can be
// in the ring, from `first_row` on. `totals` is (lags, blocks, PRODUCTS).
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void correlate(
    global const uint *starts, global const lanes_t *ring, global const ulong *stamps, global lanes_t *history,
    global lanes_t *halved, global float2 *totals, const uint ring_frames, const uint first_row,
    const ulong first_stamp, const ulong begin, const ulong end, const uint filled)
{
    local float shared[LAGS_AT_ONCE * PRODUCTS * PITCH];
    const size_t start = starts[get_group_id(0)] / WIDTH;
    const uint pitch = starts[get_group_id(0) + 1] / WIDTH - start, item = get_local_id(0);
    const Column column = {item < pitch,
                           pitch,
                           ring + start * ring_frames + item,
                           history + start * (LEVELS * 2 * BUFFERS) + item,
                           halved + start * (2 * HALVED_ROWS) + item,
                           stamps,
                           ring_frames,
                           first_row,
                           first_stamp};
    correlate_level(&column, true, 0, begin, end - begin, filled, shared, totals);
    uint passed_on = filled;
    for (uint level = 1; level < LEVELS && (end >> level) > (begin >> level); level++) {
        passed_on = passed_on / 2 + 1;
        const ulong count = (end >> level) - (begin >> level);
        correlate_level(&column, false, level, begin >> level, count, passed_on, shared, totals);
    }
}
