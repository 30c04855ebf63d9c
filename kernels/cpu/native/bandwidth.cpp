// A read-only loop that measures memory bandwidth.
#include "threads.h"

// Reads each whole MiB of `data` once. It interleaves a few streams, because memory is fastest that way.
EXPORT int64_t read_memory(const char* data, int64_t bytes) {
    constexpr int64_t PIECE = 1 << 20, STREAMS = 4;
    parallel(bytes / PIECE, true, [&](int64_t piece) {
        Words combined{};
        for (int64_t at = piece * PIECE; at < piece * PIECE + PIECE / STREAMS; at += CACHE_LINE)
            FOR_UNROLLED (int stream = 0; stream < STREAMS; stream++)
                combined |= read<Words>(data + at + stream * PIECE / STREAMS);
        volatile Words kept = combined;
        (void)kept;
    });
    return bytes / PIECE * PIECE;
}
