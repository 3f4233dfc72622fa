// Gathers the payloads of a detector's ports into assembled frames. Launched over (place, frame).
//
// Build constants:
//   pixel_t      the unsigned type of the assembled pixels
//   BITS         the size of a pixel in a payload: 4, 8, 12, 16 or 32
//   PORTS, PORT_PIXELS
//   DIVIDES      1 if a double pixel's counts are divided among its places

// An entry of `map` has, from its lowest bit: the pixel, counted through all ports in turn; two bits for
// which of that pixel's places this is; and two for the logarithm of their number.
#define SOURCE_BITS 28
#define NO_PIXEL 0xffffffffu
// What a receiver fills lost packets with. It is no count, so it is never divided.
#define PADDING ((uint)((1ul << BITS) - 1))

// Payloads lie at any alignment, so they are read by bytes.
static inline uint read_payload(global const uchar *payload, uint index)
{
#if BITS == 4
    return (payload[index / 2] >> (index % 2 ? 0 : 4)) & 15;
#elif BITS == 12
    const uint at = index + index / 2;
    return ((payload[at] | (uint)payload[at + 1] << 8) >> (index % 2 * 4)) & 0xfff;
#else
    uint value = 0;
#pragma unroll
    for (uint byte = 0; byte < BITS / 8; byte++)
        value |= (uint)payload[(size_t)index * (BITS / 8) + byte] << 8 * byte;
    return value;
#endif
}

// `payloads` has an offset and a size for each port of each frame. The size is 0 where the port is lacking.
kernel void assemble(global const uchar *restrict wire, global const ulong2 *restrict payloads,
                     global int *restrict status, global pixel_t *restrict frames,
                     global const uint *restrict map, uint places, uint stride)
{
    const uint place = get_global_id(0), frame = get_global_id(1);
    if (place >= places)
        return;
    if (place == 0)
        status[frame] = 0;
    const uint entry = map[place], source = entry & ((1u << SOURCE_BITS) - 1);
    uint value = NO_PIXEL;
    if (entry != NO_PIXEL) {
        const ulong2 payload = payloads[frame * PORTS + source / PORT_PIXELS];
        if (payload.y) {
            value = read_payload(wire + payload.x, source % PORT_PIXELS);
#if DIVIDES
            // The remainder goes to the first places, which keeps the sum.
            const uint shift = entry >> (SOURCE_BITS + 2), rank = (entry >> SOURCE_BITS) & 3;
            if (value != PADDING)
                value = (value >> shift) + (rank < (value & ((1u << shift) - 1)));
#endif
        }
    }
    frames[(size_t)frame * stride + place] = (pixel_t)value;
}
