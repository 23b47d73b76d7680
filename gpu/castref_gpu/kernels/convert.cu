// Rewrites a matrix at load, from a file's layout (see castref_engine.checkpoint.formats) to that of formats.cuh.
// BITS is the result's: 8 keeps the scales and levels of narrower codes, and 16 and 32 can also transpose.
#include "formats.cuh"

struct Convert {
    const unsigned char* stored;  // (rows, stored_stride)
    i64 stored_stride;
    i64 stored_bits;
    const float* column_scales;   // (columns,) or null; only for a result of 16 or 32 bits
    INT rows;
    INT columns;
    INT runs;                     // of rows, each to be transposed; 0 for no transposition
    char* out;                    // zeros, which stay as its padding
    i64 out_stride;
};

// The code of a column, less the code that stands for zero.
INLINE int stored_level(const unsigned char* codes, int bits, int groups, int column) {
    if (bits == 8) return codes[column] - 128;
    int low = codes[column / 2] >> (column % 2 * 4) & 15;
    if (bits == 4) return low - 8;
    int fifths = codes[16 * groups + column / 32 * 4 + column % 8 / 2];
    return low + 16 * (fifths >> (column % 32 / 8 * 2 + column % 2) & 1) - 16;
}

KERNEL(512, 2) convert(Convert p) {
    int groups = (p.columns + 31) / 32, columns = SCALED ? 32 * groups : p.columns;
    FOR_GRID(i, i64(p.rows) * columns) {
        int row = i / columns, column = i % columns;
        const unsigned char* stored = p.stored + row * p.stored_stride;
        const bf16* halves = (const bf16*)stored;  // the scales, or the weights of a bf16 row
        int level = p.stored_bits <= 8 ? stored_level(stored + 2 * groups, p.stored_bits, groups, column) : 0;
#if BITS <= 8
        unsigned char* out = (unsigned char*)p.out + row * p.out_stride;
        out[column] = level + 128;
        if (column % 32 == 0) ((bf16*)(out + columns))[column / 32] = halves[column / 32];
#else
        float value = p.stored_bits == 32   ? ((const float*)stored)[column]
                      : p.stored_bits == 16 ? to_float(halves[column])
                                            : level * to_float(halves[column / 32]);
        if (p.column_scales) value *= p.column_scales[column];
        int out_row = row, out_column = column;
        if (p.runs) {
            int inputs = p.rows / p.runs;
            out_row = row / inputs * p.columns + column, out_column = row % inputs;
        }
        char* out = p.out + out_row * p.out_stride;
        if (BITS == 32) store((float*)out + out_column, value);
        else store((bf16*)out + out_column, value);
#endif
    }
}
