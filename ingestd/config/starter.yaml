# An ingestd configuration. Check it with `ingestd check FILE`, and start it with `ingestd run FILE`.
# Remove the # before a setting to use it. Relative paths start at this file's folder.
version: 1

input:
  # The detector's stream. A DECTRIS detector sends Stream V2 on port 31001, and V1 on 9999.
  # With no detector at hand, `ingestd simulate` sends to this address.
  endpoints: tcp://127.0.0.1:31001
  # format: auto          # or dectris-v1, dectris-v2, array, sls
  # socket: pull          # sub, for a sender that publishes
  # connections: 1        # more, where one connection cannot carry the rate
  # when_full: block      # block holds the sender back; drop skips the analysis of frames

device: auto              # a GPU, or else the CPU with a warning; gpu makes a missing GPU an error

# Corrections and analyses can change while the daemon runs: see `reload` below.
corrections:
  # mask: mask.npy        # non-zero is bad; also TIFF, EDF, CBF, .msk, file.h5::/path
  # dark: dark.edf        # subtracted
  # flat: flat.tif        # divided by

analyses:
  totals: {type: stats}   # each frame's sum, maximum and number of valid pixels
  # preview: {type: image, every: 100, bin: 4}
  # average: {type: accumulate}
  # iq: {type: azimuthal, poni: geometry.poni, bins: 1000, unit: q_nm^-1}
  # virtual:
  #   type: regions
  #   regions:
  #     bright: {annulus: {center: [48, 48], inner: 0, outer: 12}}
  #     corner: {rect: {rows: [0, 10], columns: [0, 10]}}

# The daemon binds these. 127.0.0.1 serves this machine alone, and * anyone who can reach it.
output:
  publish: tcp://127.0.0.1:5560     # results for any number of readers, such as `ingestd watch`
  # push: tcp://127.0.0.1:5561      # results without loss for one reader, who holds the input back
  # forward: tcp://127.0.0.1:5562   # every input message, for the facility's file writer
  files:                            # each series' frames as NXmx, with its results beside them
    folder: data
    # name: "{sample}/run_{series:04}"
    # frames: all                   # or none, or a flag such as spots.hit

control: 127.0.0.1:8561   # for `ingestd prepare`, `wait` and `reload`
http: 127.0.0.1:8560      # the dashboard, /metrics, /status and /healthz
reload: signal            # on SIGHUP; watch also reloads when this file, or one that it names, changes
