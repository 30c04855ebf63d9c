// A loop that only reads, for measuring the memory's bandwidth.
#include "threads.h"

// Reads each whole MiB of `data` once, as a few interleaved streams, which is how memory is fastest.
EXPORT int64_t read_memory(const char* data, int64_t bytes) {
    constexpr int64_t PIECE = 1 << 20, STREAMS = 4;
    parallel(bytes / PIECE, true, [&](int64_t piece) {
        Words seen{};
        for (int64_t at = piece * PIECE; at < piece * PIECE + PIECE / STREAMS; at += CACHE_LINE)
            FOR_UNROLLED (int stream = 0; stream < STREAMS; stream++)
                seen |= read<Words>(data + at + stream * PIECE / STREAMS);
        volatile Words kept = seen;
        (void)kept;
    });
    return bytes / PIECE * PIECE;
}
