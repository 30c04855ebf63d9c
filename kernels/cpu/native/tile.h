// A tile is a GEMM's unit of work: a few tokens times a few panels, with every sum held in a register.
//
// Each format of weights is a struct with
//     Input                      one token's activations for GROUP columns, in the form that `multiply` reads
//     TOKENS, FEW                the most tokens in a tile of 2 panels, and in one of 4
//     prepare(input, x)          makes an Input
//     multiply<M, V>(tile)       for M tokens and V panels
#pragma once

#include "matrix.h"

constexpr int MAX_PANELS = 4;

struct Tile {
    const Matrix& matrix;
    int64_t panel[MAX_PANELS];
    const void* inputs;  // Input [groups, TOKENS]
    // Prefetching starts `ahead` bytes past each panel's header, and advances by `pace` bytes for each vector read.
    int64_t ahead, pace;
    Floats* out;  // [M, V]
    // Only integer weights have these, as [scales, V]. See scales.h. `mins` may be null.
    const Floats *scales, *mins;
};

// Walks along a tile's panels, a vector at a time.
template <int V> struct Reader {
    const char* panels[V];
    int64_t at = 0, ahead, pace;

    INLINE explicit Reader(const Tile& tile) : ahead(tile.ahead), pace(tile.pace) {
        const char* first = tile.matrix.data + tile.matrix.header_bytes();
        FOR_UNROLLED (int v = 0; v < V; v++) panels[v] = first + tile.panel[v] * tile.matrix.panel_bytes();
    }
    INLINE const char* operator[](int v) const { return panels[v] + at; }
    INLINE void advance(int64_t bytes) {
        FOR_UNROLLED (int v = 0; v < V; v++)
            V == MAX_PANELS ? prefetch_near(panels[v] + ahead) : prefetch(panels[v] + ahead);
        at += bytes, ahead += pace;
    }
};
