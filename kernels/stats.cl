// Sum, maximum and number of the valid pixels in each tile of each frame, and the number of overloads.
// The host adds the tiles up.
//
// Build constants:
//   TILE   pixels in a tile; at most 32768
//   GROUP  work-items that share a tile; a power of two

// Both numbers share a word, with the overloads in its upper half. A tile is too small to overflow either.
// On a CPU they are joined only at a tile's end, since two narrow counts vectorise better.
static inline uint count(const Batch *batch, Pixel pixel, size_t index)
{
    return pixel.valid + ((uint)is_overload(batch, pixel.raw, index) << 16);
}

#if EXACT

typedef struct {
    long sum, max, counts;
} Tile;

static inline Tile merge_tiles(Tile a, Tile b)
{
    return (Tile){a.sum + b.sum, max(a.max, b.max), a.counts + b.counts};
}

static inline Tile scan(const Batch *batch, uint frame, size_t begin, size_t end)
{
#if RAW_BYTES == 4
    typedef raw_t wide_t;
    long sum = 0;
#else
    // Compilers do not vectorise the maximum of a type that is narrower than int.
    typedef int wide_t;
    int sum = 0;
#endif
#if GROUP > 1
    uint counts = 0;
#else
    ushort valid = 0, overloads = 0;
#endif
    wide_t largest = RAW_MIN;
#if GROUP > 1
#pragma unroll 8
#elif RAW_BYTES < 4 && defined(__x86_64__)
    // Left to itself, the compiler fits the width to the sum, and leaves the pixels' vectors half empty.
    // Only a compiler for the CPU itself is told so, since Oclgrind cannot run the result.
#pragma clang loop vectorize_width(32)
#endif
    for (size_t i = begin; i < end; i += GROUP) {
        const Pixel pixel = read_pixel(batch, frame, i);
        const wide_t candidate = pixel.valid ? pixel.raw : RAW_MIN;
        sum += pixel.valid ? pixel.raw : 0;
        largest = candidate > largest ? candidate : largest;
#if GROUP > 1
        counts += count(batch, pixel, i);
    }
#else
        valid += pixel.valid;
        overloads += is_overload(batch, pixel.raw, i);
    }
    const uint counts = valid + ((uint)overloads << 16);
#endif
    return (Tile){sum, largest, counts};
}

#else

typedef struct {
    float2 sum;
    float max;
    uint counts;
} Tile;

static inline Tile merge_tiles(Tile a, Tile b)
{
    return (Tile){merge_compensated(a.sum, b.sum), fmax(a.max, b.max), a.counts + b.counts};
}

#if GROUP > 1

static inline Tile scan(const Batch *batch, uint frame, size_t begin, size_t end)
{
    Tile tile = {(float2)0.0f, -INFINITY, 0};
#pragma unroll 4
    for (size_t i = begin; i < end; i += GROUP) {
        const Pixel pixel = read_pixel(batch, frame, i);
        const float candidate = pixel.valid ? pixel.value : -INFINITY;
        tile = (Tile){add_compensated(tile.sum, pixel.valid ? pixel.value : 0.0f),
                      candidate > tile.max ? candidate : tile.max, tile.counts + count(batch, pixel, i)};
    }
    return tile;
}

#else

#define LANES 16
#define STRIP (32 * LANES)

// A compiler may not reorder a float sum, so it cannot vectorise one. This form therefore corrects a strip of
// pixels in a loop that the compiler does vectorise, and then sums the strip with explicit vectors. An
// invalid pixel is stored as NaN.
static inline Tile scan(const Batch *batch, uint frame, size_t begin, size_t end)
{
    float values[STRIP], totals[LANES], residues[LANES], maxima[LANES];
    float16 total = 0.0f, residue = 0.0f, largest = -INFINITY;
    ushort valid = 0, overloads = 0;
    for (; begin < end; begin += STRIP) {
        const size_t length = min((size_t)STRIP, end - begin);
        for (size_t i = 0; i < length; i++) {
            const Pixel pixel = read_pixel(batch, frame, begin + i);
            values[i] = pixel.valid ? pixel.value : NAN;
            valid += pixel.valid;
            overloads += is_overload(batch, pixel.raw, begin + i);
        }
        for (size_t i = length; i % LANES; i++)
            values[i] = NAN;
        for (size_t i = 0; i < length; i += LANES) {
            const float16 value = vload16(0, values + i), term = value == value ? value : (float16)0.0f;
            const float16 sum = total + term, taken = sum - total;
            residue += (total - (sum - taken)) + (term - taken);
            total = sum;
            largest = value > largest ? value : largest;
        }
    }
    Tile tile = {(float2)0.0f, -INFINITY, valid + ((uint)overloads << 16)};
    vstore16(total, 0, totals);
    vstore16(residue, 0, residues);
    vstore16(largest, 0, maxima);
    for (int i = 0; i < LANES; i++)
        tile = merge_tiles(tile, (Tile){(float2)(totals[i], residues[i]), maxima[i], 0});
    return tile;
}

#endif

#endif

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void tile_stats(BATCH, global Tile *tiles)
{
    const Batch batch = OPEN_BATCH;
    const uint frame = get_group_id(1), lane = get_local_id(0), begin = get_group_id(0) * TILE;
    Tile tile = scan(&batch, frame, begin + lane, min(begin + TILE, batch.pixels));
#if GROUP > 1
    local Tile shared[GROUP];
    shared[lane] = tile;
    for (uint width = GROUP / 2; width > 0; width /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (lane < width)
            shared[lane] = tile = merge_tiles(tile, shared[lane + width]);
    }
#endif
    if (lane == 0)
        tiles[frame * get_num_groups(0) + get_group_id(0)] = tile;
}
