// Rectangles of tokens, small enough that one head's share of them stays in cache.
#pragma once

#include <algorithm>

#include "lookahead.h"
#include "problem.h"

constexpr Index TILE = 128;  // tokens, at most; also the stride of arrays with one float per token
constexpr Index TILE_COLUMNS = 16;
constexpr int RUN = 8;  // tokens that a stencil holds in registers: enough to hide the FMA's latency

inline Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

// A halo holds a tile's rows with a margin of neighbours, zero outside the image, so stencils need no
// borders.
struct Tile {
    bool on_grid;  // prefix tokens form tiles of their own, with no neighbours
    Index top, left, rows, columns, count;
    Index window, conv_size, margin, pitch;
    // Entries past `count`, up to a whole vector, repeat the last token. What is computed for them is
    // dropped.
    Index token[TILE], halo_offset[TILE];
    float row[TILE], column[TILE];

    Index taps() const { return window * window; }
};

// Work that reads no neighbours takes strips of consecutive tokens, which stream from memory.
enum Shape { RECTANGLES, STRIPS };

struct Tiling {
    const Problem& p;
    const Index columns = std::min(p.width, TILE_COLUMNS);
    const Index rows = divide_up(p.height, divide_up(p.height, TILE / columns));
    const Index across = divide_up(p.width, columns);
    const Index grid_tiles = across * divide_up(p.height, rows);
    const Index margin = std::max(p.window, p.conv_size) / 2;

    // A run of tokens that overhangs the last row reads, and ignores, a few rows more.
    Index halo_floats() const {
        return (std::max(TILE, (rows + 2 * margin) * (columns + 2 * margin)) + RUN) * p.padded();
    }

    // Visits one of `chunks` equal shares of an image. Before each tile, `announce` hears which runs of
    // tokens the next one will read.
    template <class Announce, class Visit>
    void for_tiles(Shape shape, Index chunk, Index chunks, const Announce& announce,
                   const Visit& visit) const {
        Tile tile;
        for (Index i = grid_tiles * chunk / chunks, end = grid_tiles * (chunk + 1) / chunks; i < end; ++i) {
            lookahead.clear();
            if (shape == STRIPS) {
                if (i + 1 < end) announce(p.prefix + strip(i + 1), strip(i + 2) - strip(i + 1));
                describe(tile, true, 0, strip(i), 1, strip(i + 1) - strip(i));
            } else {
                if (i + 1 < end) announce_rectangle(i + 1, announce);
                const Index top = i / across * rows, left = i % across * columns;
                describe(tile, true, top, left, std::min(rows, p.height - top),
                         std::min(columns, p.width - left));
            }
            visit(tile);
        }
        for (Index first = 0; chunk == 0 && first < p.prefix; first += TILE) {
            describe(tile, false, 0, first, 1, std::min(TILE, p.prefix - first));
            visit(tile);
        }
    }

    Index strip(Index i) const { return p.height * p.width * i / grid_tiles; }

    // With its margin, less what the rectangle on its left has read.
    template <class Announce>
    void announce_rectangle(Index i, const Announce& announce) const {
        const Index top = i / across * rows, left = i % across * columns;
        const Index begin = left ? left + margin : 0, end = std::min(left + columns + margin, p.width);
        for (Index r = std::max<Index>(top - margin, 0); r < std::min(top + rows + margin, p.height); ++r)
            if (begin < end) announce(p.prefix + r * p.width + begin, end - begin);
    }

    void describe(Tile& tile, bool on_grid, Index top, Index left, Index tile_rows,
                  Index tile_columns) const {
        tile.on_grid = on_grid, tile.top = top, tile.left = left;
        tile.rows = tile_rows, tile.columns = tile_columns, tile.count = tile_rows * tile_columns;
        tile.window = on_grid ? p.window : std::min<Index>(p.window, 1);
        tile.conv_size = on_grid ? p.conv_size : 0;
        tile.margin = on_grid ? margin : 0;
        tile.pitch = tile_columns + 2 * tile.margin;
        for (Index i = 0, r = 0, c = 0; i < divide_up(tile.count, 16) * 16; ++i) {
            tile.token[i] = (on_grid ? p.prefix : 0) + (top + r) * p.width + left + c;
            tile.halo_offset[i] = ((r + tile.margin) * tile.pitch + c + tile.margin) * p.padded();
            tile.row[i] = top + r, tile.column[i] = left + c;
            if (i + 1 < tile.count && ++c == tile_columns) c = 0, ++r;
        }
    }
};
