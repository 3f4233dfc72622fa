// Sum, maximum and number of the valid pixels in each tile of each frame. The host adds the tiles up.
//
// Build constants:
//   TILE   pixels in a tile; at most 32768
//   GROUP  work-items that share a tile; a power of two

#if EXACT

typedef struct {
    long sum, max, valid;
} Tile;

static inline Tile merge_tiles(Tile a, Tile b)
{
    return (Tile){a.sum + b.sum, max(a.max, b.max), a.valid + b.valid};
}

static inline Tile scan(const Batch *batch, uint frame, size_t begin, size_t end)
{
#if RAW_BYTES == 4
    long sum = 0;
#else
    int sum = 0;
#endif
    uint valid = 0;
    raw_t largest = RAW_MIN;
#if GROUP > 1
#pragma unroll 8
#endif
    for (size_t i = begin; i < end; i += GROUP) {
        const Pixel pixel = read_pixel(batch, frame, i);
        const raw_t candidate = pixel.valid ? pixel.raw : RAW_MIN;
        sum += pixel.valid ? pixel.raw : 0;
        largest = candidate > largest ? candidate : largest;
        valid += pixel.valid;
    }
    return (Tile){sum, largest, valid};
}

#else

typedef struct {
    float2 sum;
    float max;
    uint valid;
} Tile;

static inline Tile merge_tiles(Tile a, Tile b)
{
    return (Tile){merge_compensated(a.sum, b.sum), fmax(a.max, b.max), a.valid + b.valid};
}

static inline Tile add_pixel(Tile tile, Pixel pixel)
{
    const float candidate = pixel.valid ? pixel.value : -INFINITY;
    return (Tile){add_compensated(tile.sum, pixel.valid ? pixel.value : 0.0f),
                  candidate > tile.max ? candidate : tile.max, tile.valid + pixel.valid};
}

static inline Tile scan(const Batch *batch, uint frame, size_t begin, size_t end)
{
    Tile tile = {(float2)0.0f, -INFINITY, 0};
#if GROUP > 1
#pragma unroll 4
#endif
    for (size_t i = begin; i < end; i += GROUP)
        tile = add_pixel(tile, read_pixel(batch, frame, i));
    return tile;
}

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
