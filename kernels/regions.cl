// The sum over each tile of each region of each frame, and its first moments. The host adds the tiles up.
//
// A region is a list of runs along rows, so the work is in proportion to its area. A tile is a fixed
// share of one region's runs, which keeps the order of a float sum independent of the batch.
//
// Build constants:
//   INTEGER  1 for exact sums, which have no weights
//   TERMS    1 for the sum alone; 3 with the sums of value * row and value * column
//   GROUP    work-items that share a tile; a power of two
//   LANES    work-items of a group that share a run; a power of two

#define MAX_RUN 256  // so that the moment of a run of 16-bit pixels fits 32 bits

typedef struct {
    uint row, column;
    uint length;   // at most MAX_RUN
    uint weights;  // the index of its first weight
} __attribute__((aligned(16))) Run;

#if INTEGER

typedef long Term, Partial;
#define settle(partial) (partial)

static inline Term merge_terms(Term a, Term b)
{
    return a + b;
}

static inline void add_run(Partial *terms, const Batch *batch, uint frame, Run run, uint lane,
                           global const float *weights)
{
#if RAW_BYTES == 4
    long sum = 0, moment = 0;
#else
    int sum = 0, moment = 0;
#endif
    const size_t first = run.row * batch->columns + run.column;
#if LANES > 1
#pragma unroll 4
#endif
    for (int i = lane; i < (int)run.length; i += LANES) {
        const Pixel pixel = read_pixel(batch, frame, first + i);
        const raw_t value = pixel.valid ? pixel.raw : 0;
        sum += value;
#if RAW_BYTES == 4
        moment += (long)value * i;
#else
        moment += value * i;
#endif
    }
    terms[0] += sum;
#if TERMS == 3
    terms[1] += (long)sum * run.row;
    terms[2] += (long)sum * run.column + moment;
#endif
}

#else

typedef float2 Term;

static inline Term merge_terms(Term a, Term b)
{
    return merge_compensated(a, b);
}

static inline float weighted_value(const Batch *batch, uint frame, size_t index, float weight)
{
    const Pixel pixel = read_pixel(batch, frame, index);
    // A run may span pixels of weight 0. Leave them out, since an infinite pixel times 0 would give NaN.
    return (pixel.valid & (weight != 0.0f)) ? pixel.value * weight : 0.0f;
}

#if LANES > 1

typedef float2 Partial;
#define settle(partial) (partial)

static inline void add_run(Partial *terms, const Batch *batch, uint frame, Run run, uint lane,
                           global const float *weights)
{
    const size_t first = run.row * batch->columns + run.column;
#pragma unroll 4
    for (uint i = lane; i < run.length; i += LANES) {
        const float value = weighted_value(batch, frame, first + i, weights[run.weights + i]);
        terms[0] = add_compensated(terms[0], value);
#if TERMS == 3
        terms[1] = add_compensated(terms[1], value * run.row);
        terms[2] = add_compensated(terms[2], value * (run.column + i));
#endif
    }
}

#else

// A compiler may not reorder a compensated sum to vectorise it, so the CPU form keeps eight sums itself: the
// sums in .lo, and their rounding errors in .hi.
typedef float16 Partial;

static inline void add_eight(Partial *sum, const float8 *term)
{
    const float8 before = (*sum).lo, total = before + *term, taken = total - before;
    *sum = (float16)(total, (*sum).hi + ((before - (total - taken)) + (*term - taken)));
}

static inline Term merge_eight(const Partial *partial)
{
    const float *parts = (const float *)partial;
    Term sum = 0.0f;
    for (int i = 0; i < 8; i++)
        sum = merge_compensated(sum, (float2)(parts[i], parts[8 + i]));
    return sum;
}
#define settle(partial) merge_eight(&(partial))

static inline void add_run(Partial *terms, const Batch *batch, uint frame, Run run, uint lane,
                           global const float *weights)
{
    const size_t first = run.row * batch->columns + run.column;
    float values[MAX_RUN + 8];
    for (size_t i = 0; i < run.length; i++)
        values[i] = weighted_value(batch, frame, first + i, weights[run.weights + i]);
    vstore8((float8)0.0f, 0, values + run.length);
    for (uint i = 0; i < run.length; i += 8) {
        const float8 value = vload8(0, values + i);
        add_eight(&terms[0], &value);
#if TERMS == 3
        const float8 by_row = value * (float)run.row;
        const float8 by_column = value * ((float)(run.column + i) + (float8)(0, 1, 2, 3, 4, 5, 6, 7));
        add_eight(&terms[1], &by_row);
        add_eight(&terms[2], &by_column);
#endif
    }
}

#endif
#endif

// A work-group for each (tile, frame). Tile n has the runs from tile_starts[n] up to tile_starts[n + 1].
kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
sum_tiles(BATCH, global const Run *restrict runs, global const uint *restrict tile_starts,
          global const float *restrict weights, global Term *restrict tiles)
{
    const Batch batch = OPEN_BATCH;
    const uint tile = get_group_id(0), frame = get_group_id(1), item = get_local_id(0);
    const uint end = tile_starts[tile + 1];
    Partial partials[TERMS];
#pragma unroll
    for (int t = 0; t < TERMS; t++)
        partials[t] = 0;
    for (uint run = tile_starts[tile] + item / LANES; run < end; run += GROUP / LANES)
        add_run(partials, &batch, frame, runs[run], item % LANES, weights);
    Term terms[TERMS];
#pragma unroll
    for (int t = 0; t < TERMS; t++)
        terms[t] = settle(partials[t]);
#if GROUP > 1
    local Term shared[TERMS][GROUP];
#pragma unroll
    for (int t = 0; t < TERMS; t++)
        shared[t][item] = terms[t];
    for (uint width = GROUP / 2; width > 0; width /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < width) {
#pragma unroll
            for (int t = 0; t < TERMS; t++)
                shared[t][item] = terms[t] = merge_terms(terms[t], shared[t][item + width]);
        }
    }
#endif
    if (item == 0) {
#pragma unroll
        for (int t = 0; t < TERMS; t++)
            tiles[((size_t)frame * get_num_groups(0) + tile) * TERMS + t] = terms[t];
    }
}
