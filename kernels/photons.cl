// A JUNGFRAU's raw words as whole photons, for files. Launched over (pixel, frame).
//
// An invalid pixel becomes INT_MIN, and an overload INT_MAX. The flat field is left to whoever reads the file.
//
// Build constants:
//   HAS_DRIFT  1 if `drifts` has those of drift.cl

kernel void round_photons(BATCH, global const float *drifts, global int *photons, uint stride)
{
    const Batch batch = OPEN_BATCH;
    const uint index = get_global_id(0), frame = get_global_id(1);
    if (index >= batch.pixels)
        return;
    int raw = frame_pixels(&batch, frame)[index];
#if HAS_DRIFT
    if (raw != 0 && raw < 0x3fff)
        raw = clamp(raw - convert_int_rte(drifts[index]), 1, 0x3ffe);
#endif
    const Pixel pixel = correct_pixel(&batch, raw, index);
    const int count = clamp(convert_int_sat_rte(pixel.signal), INT_MIN / 2, INT_MAX - 1);
    photons[(size_t)frame * stride + index] =
        is_overload(&batch, raw, index) ? INT_MAX : pixel.valid && !isnan(pixel.signal) ? count : INT_MIN;
}
