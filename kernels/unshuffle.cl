// Undoes bitshuffle, from local into global memory, with the GROUP work-items of a work-group.
//
// A block of n elements is 8 * ELEMENT planes of n / 8 bytes. Plane 8 * j + b has bit b of byte j of
// every element. One byte from each of eight planes is thus an 8 x 8 matrix of bits to transpose, and
// wider words do several such matrices side by side.

#if ELEMENT == 0

static inline void unshuffle(local const uchar *block, uint size, global uchar *out)
{
    for (uint i = get_local_id(0); i < size; i += GROUP)
        out[i] = block[i];
}

#else

#define PLANES (8 * ELEMENT)

#define SWAP_BITS(type, a, b, shift, mask)            \
    {                                                 \
        const type moved = ((a >> shift) ^ b) & mask; \
        b ^= moved;                                   \
        a ^= moved << shift;                          \
    }

// Afterwards byte q of w[k] belongs to element 8 * q + k.
#define TRANSPOSE_BITS(type, w)                                                 \
    _Pragma("unroll") for (int k = 0; k < 4; k++)                               \
        SWAP_BITS(type, w[k], w[k + 4], 4, 0x0f0f0f0fu)                         \
    _Pragma("unroll") for (int k = 0; k < 4; k++)                               \
        SWAP_BITS(type, w[k + (k & 2)], w[k + (k & 2) + 2], 2, 0x33333333u)     \
    _Pragma("unroll") for (int k = 0; k < 4; k++)                               \
        SWAP_BITS(type, w[2 * k], w[2 * k + 1], 1, 0x55555555u)

// Unshuffles eight elements, at any alignment.
static inline void unshuffle_byte_column(local const uchar *column, uint plane_bytes, global uchar *out)
{
    for (int j = 0; j < ELEMENT; j++) {
        uint w[8];
#pragma unroll
        for (int b = 0; b < 8; b++)
            w[b] = column[(8 * j + b) * plane_bytes];
        TRANSPOSE_BITS(uint, w)
#pragma unroll
        for (int k = 0; k < 8; k++)
            out[k * ELEMENT + j] = w[k];
    }
}

#if GROUP == 1

#define COLUMN_BYTES 16

// Unshuffles 128 elements. Each round of interleaving takes one instruction for each vector.
static inline void unshuffle_wide_column(local const uchar *column, uint plane_bytes, global uchar *out)
{
    uchar16 rows[PLANES], mixed[PLANES];
#pragma unroll
    for (int j = 0; j < ELEMENT; j++) {
        uint4 w[8];
#pragma unroll
        for (int b = 0; b < 8; b++)
            w[b] = as_uint4(AT16(local const, column + (8 * j + b) * plane_bytes));
        TRANSPOSE_BITS(uint4, w)
#pragma unroll
        for (int k = 0; k < 8; k++)
            rows[k * ELEMENT + j] = as_uchar16(w[k]);
    }
#pragma unroll
    for (int round = 1; round < PLANES; round *= 2) {
#pragma unroll
        for (int r = 0; r < PLANES / 2; r++) {
            const uchar16 a = rows[r], b = rows[r + PLANES / 2];
            mixed[2 * r] = (uchar16)(a.lo, b.lo).s08192a3b4c5d6e7f;
            mixed[2 * r + 1] = (uchar16)(a.hi, b.hi).s08192a3b4c5d6e7f;
        }
#pragma unroll
        for (int r = 0; r < PLANES; r++)
            rows[r] = mixed[r];
    }
#pragma unroll
    for (int r = 0; r < PLANES; r++)
        AT16(global, out + 16 * r) = rows[r];
}

#else

#define COLUMN_BYTES 4

// Unshuffles 32 elements. The planes must be aligned to words, and `out` to 16 bytes.
static inline void unshuffle_wide_column(local const uchar *column, uint plane_bytes, global uchar *out)
{
    uint rows[PLANES];
#pragma unroll
    for (int j = 0; j < ELEMENT; j++) {
        uint w[8];
#pragma unroll
        for (int b = 0; b < 8; b++)
            w[b] = *(local const uint *)(column + (8 * j + b) * plane_bytes);
        TRANSPOSE_BITS(uint, w)
#pragma unroll
        for (int k = 0; k < 8; k++)
            rows[k * ELEMENT + j] = w[k];
    }
    // Byte q of rows[r] goes to out[q * PLANES + r]: transpose 4 x 4 bytes at a time.
    uint words[PLANES];
#pragma unroll
    for (int r = 0; r < PLANES; r += 4) {
        SWAP_BITS(uint, rows[r], rows[r + 2], 16, 0x0000ffffu)
        SWAP_BITS(uint, rows[r + 1], rows[r + 3], 16, 0x0000ffffu)
        SWAP_BITS(uint, rows[r], rows[r + 1], 8, 0x00ff00ffu)
        SWAP_BITS(uint, rows[r + 2], rows[r + 3], 8, 0x00ff00ffu)
#pragma unroll
        for (int q = 0; q < 4; q++)
            words[(q * PLANES + r) / 4] = rows[r + q];
    }
#pragma unroll
    for (int i = 0; i < PLANES; i += 4)
        ((global uint4 *)out)[i / 4] = (uint4)(words[i], words[i + 1], words[i + 2], words[i + 3]);
}

#endif

static inline void unshuffle(local const uchar *block, uint size, global uchar *out)
{
    const uint lane = get_local_id(0), plane_bytes = size / PLANES;
    const bool aligned = GROUP == 1 || (plane_bytes % 4 == 0 && (size_t)out % 16 == 0);
    const uint wide_bytes = aligned ? plane_bytes / COLUMN_BYTES * COLUMN_BYTES : 0;
    for (uint i = lane * COLUMN_BYTES; i < wide_bytes; i += GROUP * COLUMN_BYTES)
        unshuffle_wide_column(block + i, plane_bytes, out + i * PLANES);
    for (uint i = wide_bytes + lane; i < plane_bytes; i += GROUP)
        unshuffle_byte_column(block + i, plane_bytes, out + i * PLANES);
}

#endif
