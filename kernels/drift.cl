// Follows each pixel's drift from its G0 pedestal, and takes it out of the batch's words before any analysis
// reads them. One work-item takes a pixel through all frames in turn, so batches make no difference.
//
// `frames` is the buffer of BATCH's frames, which this kernel alone may change. `limits` has the signal, in
// ADU, from which on a pixel counts as hit. `weight` is 1 over the number of frames in the average.

kernel void follow_drift(BATCH, global ushort *frames, global float *drifts, global const float *limits,
                         float weight)
{
    const Batch batch = OPEN_BATCH;
    const uint index = get_global_id(0);
    if (index >= batch.pixels)
        return;
    const float pedestal = batch.maps[(size_t)(HAS_DARK + HAS_FLAT) * batch.pixels + index], limit = limits[index];
    float drift = drifts[index];
    for (uint frame = 0; frame < batch.count; frame++) {
        global ushort *const word = frames + (size_t)frame * batch.stride + index;
        const int raw = *word;
        // The other stages are never dark, and the ends of G0's range are no measurement.
        if (raw == 0 || raw >= 0x3fff || !frame_is_sound(&batch, frame))
            continue;
        *word = clamp(raw - convert_int_rte(drift), 1, 0x3ffe);
        // No photon lowers a pixel, so a low value is dark too. It is limited, so that a glitch counts little.
        const float signal = raw - pedestal - drift;
        drift += signal < limit ? weight * fmax(signal, -limit) : 0.0f;
    }
    drifts[index] = drift;
}
