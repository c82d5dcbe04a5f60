"""Every threshold by which the tuner and the scheduler decide, each with its reason.

Times are seconds. Read them as `policy.NAME`, so that an experiment or a test can change one.
"""

# Accuracy

FULL_TOLERANCE = 1e-4
"""The default tolerance: room for float32 sums in another order."""
HALF_TOLERANCE = 1e-2
"""The default where the model or the chosen device computes in 16 bits."""
LEAST_HALF_TOLERANCE = 1e-3
"""One rounding to float16 is an error of up to 5e-4, so 16-bit arithmetic is hopeless below this."""
SAFE_ERROR = 0.5
"""The part of the tolerance that a plan may use freely. The rest is for inputs that the samples lack."""
SAFE_TAIL_ERROR = 0.25
"""The same for an error that still grows with each region, and so differs widely between inputs."""
ROUNDING = 10
"""An error under this many times the tolerance is taken for rounding before it is taken for a fault."""
LEAST_SAMPLES = 8
"""For an accuracy goal: half of them calibrate, and the margin on fewer than the other half would be vast."""
MOST_CALIBRATING = 32
"""Ranges settle with so many samples, and any more serve better to judge."""
GROSS_LOSS = 10
"""A goal is for the mean. One request refutes a plan only by losing this many times what is allowed."""
PERMITTED_ROUNDING = 2
"""Where a model lets engines round, a plan may be this many times as far from exact as the reference is."""
NEAR_MISS = 3
"""On made-up inputs, the only possible plan may miss by this factor and still be judged on real ones."""
UNRELATED = 1.0
"""An error as large as the values themselves says only that two answers are unrelated."""
WORTH_A_WARNING = 0.1
"""The user is told if being exact costs more than this part of the speed."""

# Checks on live requests

CHECKING_SHARE, LOOKING_SHARE = 0.015, 0.005
"""The parts of a graph's request time for rerunning requests on the reference, and for choosing which."""
CHECKING_ADVANCE = 0.1
"""What a check of an unusual request may borrow, so that a small model's fault is found at once."""
FAR_ABOVE, FAR_BELOW = 2.0, 64.0
"""An input is unusual if it is so many times larger, or smaller, than any that a plan was verified on."""
MOST_WAITING_CHECKS, MOST_COUNTEREXAMPLES = 3, 4
"""Each holds a copy of a request, and each counterexample lengthens every later verification."""

# Timing

TURN_SECONDS = 0.02
"""A contender's turn in a round of latency: long enough to warm the caches that another one emptied."""
THROUGHPUT_TURN_SECONDS = 0.08
"""A turn in a round of throughput, which must also fill and drain the devices."""
PAUSE_SECONDS = 0.002
"""Between turns, for one engine's threads to stop spinning."""
ASSUMED_NOISE = 0.06
"""The scatter of one round before any is seen. It keeps a few rounds that agree by luck from proving much."""
CLEAR_LEAD = 1.5
"""A contender that is this many times as fast as another in every round needs no more rounds."""
SHORT_ROUNDS, SHORT_SECONDS = 5, 1.5
"""A newcomer's timing against the best so far. It need only show whether the newcomer is in reach."""
FINAL_ROUNDS, FINAL_SECONDS = 30, 15.0
"""The most that the final gets. More rounds resolve differences that are too small to matter."""
FINAL_SHARE = 0.35
"""The most of the budget that is kept back for the final."""
HEAVY_LOAD = 0.25
"""Other programs that use this much of the CPU make timings unsure."""
UNSURE_LIFETIME = 3600.0
"""A plan from unsure timings serves a restart, but not for good."""

# Acceptance

LEAST_GAIN = 0.01
"""A plan that is less simple must save this much, and one standard error."""
SPLIT_GAIN = 0.02
"""A split must save this much, two standard errors and half of the spread: cuts suffer most under load."""
MARGINAL_GAIN = 0.2
"""A plan beyond `SAFE_ERROR` must save this much. OpenVINO on Whisper triples its error on some inputs."""
MOST_FINALISTS = 5
"""Each finalist holds the weights."""
MOST_FINALISTS_FOR_GOAL = 2
"""The final holds them beside the samples and the calibration, and such plans differ far more."""
IN_REACH = 1.25
"""A candidate that takes this many times the fastest one's time leaves before the final."""
FAR_BEHIND = 4.0
"""The simplest candidate stays up to this: one short timing is too little to unseat it."""

# Candidates

TINY_SECONDS = 100e-6
"""A request this brief gains nothing from another engine, or from being handed to another thread."""
HOPELESS = 10.0
"""A stand-in or a mix that is estimated at this many times the best time is not worth compiling."""
MOST_PIECES = 8
"""A device that needs more subgraphs than this to take all that it can is left to the partitioner."""
MOST_SPLITS = 3
"""How often the partitioner is asked again, with the timings of its last answer."""
SWITCH_SHARE = 0.01
"""A handover between CPU engines costs this much of the model's time, in changed layouts and cold caches."""
SETTINGS_REACH, TAIL_REACH = 1.4, 2.0
"""Other settings, or only a part of the model, will not help an engine that is so many times slower."""
ONE_THREAD_SECONDS = 0.01
"""Fewer threads can win only where the work is so brief that waking them counts."""
MOST_VARIED_BYTES = 1 << 30
"""Beyond this, what other settings might gain is not worth holding the weights again."""
REGIONS = 8
"""How many parts a plan is cut into, to give some of them to another device or precision."""
WORTH_A_HINT = 1.05
"""The speed-up from which a report mentions a precision that the tolerance rules out."""
REPLICA_REACH = 1.6
"""An engine that takes this many times as long as another on the same hardware makes no replica."""
WORTH_JOINING = 20.0
"""A replica this many times slower than the fastest adds little, and holds many results up."""
PIPELINE_REACH = 1.2
"""A pipeline is compiled if its slowest stage is predicted at no more than this many times the best pace."""
MANY_CORES = 8
"""From this many, a request on every fourth core is tried beside a request on each."""

# When to tune

TUNING_SHARE = 0.1
"""Background tuning uses at most this part of the time spent on requests, over all graphs of the process."""
MOST_ALLOWANCE = 10.0
"""The most unused tuning time that a new job inherits, so that a long-tuned server is not slowed at once."""
START_SECONDS = 1.0
"""What starting a search costs before any compile: importing the other engines and asking their devices."""
COMPILE_BYTES_A_SECOND = 100e6
"""How fast an engine takes weights, until one of its compiles has been timed."""
STORED_BYTES_A_SECOND = 300e6
"""How fast the winner's compiled blobs go into the cache, which the budget must cover too."""
LEAST_TRAFFIC = 0.25
"""Less time on requests than this is worth neither a search nor a note in the cache."""
LONGEST_HOLD = 5.0
"""No request waits longer for a round of timing, and no round waits longer for requests to end."""
EXIT_SECONDS = 0.05
"""An exiting process gives a step that is under way this long to end by itself."""
DOMINANT_SHARE = 0.75
"""A shape with this much of the traffic is tuned for before open shapes are."""
LEAST_CALLS = 8
"""A shape that has come less often is not yet known to recur."""
MOST_SHAPES, MOST_SHAPE_BYTES = 8, 2 << 30
"""Each plan for fixed shapes holds the weights again, so both their number and their bytes are bounded."""
SPARE_BYTES = 64 << 20
"""Larger weights are not held twice for shapes that the caller's samples give no sign of."""

# Batching

BATCH_GAIN = 0.02
"""A batch twice as large must be this much more efficient, since its requests wait for each other."""
BATCH_REACH = 4
"""Requests to merge are sought among the oldest, as many as would fill so many batches."""
BATCH_RECENT_RUNS = 15
"""The cost of a batch size is the median of so many runs, which a compile or a pause does not move."""
BATCH_TRIALS, BATCH_STALE_RUNS = 3, 400
"""A batch size is tried so many times, and again once it has not been chosen for so many runs."""
BATCH_HOPE = 0.9
"""An untried batch size is taken to cost this many times the best known, so that it gets its turn."""
BATCH_CHECKS = 5
"""Batching is given up once its check has failed on so many requests. One may just not suit the check."""

# Changing sizes

MOST_REFUSED = 0.5
"""A preferred device that refuses more of the arithmetic than this is left out, with a warning."""
TOY_ARITHMETIC = 1000
"""A static model with fewer multiplications and additions only tries a device out, so it gets what it can."""
LEAST_BUCKET, BUCKET_HEADROOM = 16, 1.5
"""A length that no bucket takes gets the next power of two above both, so that few more requests miss."""
MOST_JOINED_WORK = 4.0
"""Such a bucket also takes in the largest one so far, unless that multiplies its work by more."""
BUCKET_STEP = 8
"""Buckets that follow the traffic have lengths in steps of this, or exactly those of a request."""
PROMPT_CHUNK = 128
"""The positions that a device with static shapes reads at once, in one pass over the weights."""
BUCKET_GAIN = 0.1
"""Another bucket is compiled if it would have saved this part of the recent requests' work."""
BUCKET_TRAFFIC, LONGEST_REVIEW = 128, 4096
"""How many recent requests choose the buckets, and how many may pass until those are chosen again."""
EXPECTED_SPEEDUP = 4.0
"""Until it is timed, an accelerator is taken to be this fast, which bounds the padding worth trying."""
CROSSOVER_ROUNDS, CROSSOVER_GAIN = 3, 0.05
"""The rounds of timing at each size, and the part of the time that an accelerator must save there."""
RETRY_GROWTH = 4
"""An accelerator that lost is tried again once requests have this many times the work."""

# Devices in trouble

SLOWDOWN = 2.0
"""A call is slow when it takes this many times the plan's usual time."""
SLOW_CALLS, SLOW_SECONDS = 8, 2.0
"""A slowdown is lasting after so many slow calls in a row, over at least so long."""
LEAVING_GAIN = 1.25
"""How many times as fast another plan must be for a slow device to be left. The gap prevents flapping."""
RETRY_SECONDS, LONGEST_RETRY_SECONDS = 10.0, 600.0
"""The wait before a device that was left is tried again. It doubles with each failure."""
