// The trainer's causal attention on tensor cores, with no array of scores (FlashAttention; Dao et al., 2022). WIDTH is
// head_dim, a multiple of 16. A warp owns 16 positions, and its block passes tiles of the positions that they meet
// through shared memory. Backwards, queries and keys own their sums in separate launches, so nothing is added
// atomically.
#include "tensor_cores.cuh"

constexpr int OWN = 64, MET = WIDTH <= 64 ? 64 : 32;  // a block's own positions, and those of a tile

struct Attention {
    const bf16* q;        // (stacks, group * length, WIDTH), scaled; a stack is one KV head of one sequence
    const bf16* k;        // (stacks, length, WIDTH)
    const bf16* v;        // like k
    float* mixed;         // like q
    float* log_totals;    // (stacks, group * length) of each query's exponentials
    const bf16* d_mixed;  // like q. This and the rest are null forwards.
    float* means;         // like log_totals: the mean gradient for a query's weights
    float* d_q;
    float* d_k;
    float* d_v;
    INT group;
    INT length;
    INT window;

    INLINE bool sees(int query, int key) const { return u32(query - key) < u32(window) && query < length; }
};

// Where a block and a lane are. The blocks with the most work come first.
struct Place {
    int head, first;  // among all heads of q or of k, and the block's first position

    INLINE Place(int length, bool of_queries) {
        int runs = (length + OWN - 1) / OWN, heads = gridDim.x / runs, run = blockIdx.x / heads;
        head = blockIdx.x % heads, first = OWN * (of_queries ? runs - 1 - run : run);
    }
    INLINE int position(int half) const { return first + 16 * WARP + LANE / 4 + 8 * half; }
};

// Rows as in `multiply`. Entry i of a block of 8 columns is in the row half i / 2, and in column `column(block, i)`.
template <int COLUMNS> struct Sums {
    float of[COLUMNS / 8][4] = {};

    INLINE static int column(int block, int i) { return 8 * block + LANE % 4 * 2 + i % 2; }

    // use(sum, half, column, i), where i counts this lane's sums.
    template <class Use> INLINE void each(Use use) {
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; i++) use(of[i / 4][i % 4], i % 4 / 2, column(i / 4, i), i);
    }

    INLINE void write(float* head, const Place& place, int length) const {
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; i += 2)
            if (int position = place.position(i % 4 / 2); position < length)
                *(float2*)(head + position * COLUMNS + column(i / 4, 0)) =
                    float2{of[i / 4][i % 4], of[i / 4][i % 4 + 1]};
    }
};

// A warp's own rows of a head, as `multiply` takes them.
struct Rows {
    u32 of[2][WIDTH / 8];

    INLINE Rows(const bf16* head, const Place& place, int length) {
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++)
            of[i % 2][i / 2] =
                ((const u32*)(head + min(place.position(i % 2), length - 1) * WIDTH))[i / 2 * 4 + LANE % 4];
    }
};

struct alignas(16) Tile {
    bf16 of[MET][WIDTH + 8];  // padded, so that neighbouring rows lie in different banks

    // Past the end the last row stands in.
    INLINE void load(const bf16* head, int first, int length) {
#pragma unroll
        for (int k = 0, i = threadIdx.x; k < (MET * WIDTH / 8 + 127) / 128; k++, i += 128) {
            int row = i / (WIDTH / 8), piece = i % (WIDTH / 8);
            if (row < MET)
                ((uint4*)of[row])[piece] = ((const uint4*)(head + min(first + row, length - 1) * WIDTH))[piece];
        }
    }

    // The products of the own rows with this tile's.
    INLINE Sums<MET> dots(const Rows& own) const {
        Sums<MET> sums;
#pragma unroll
        for (int i = 0; i < MET / 16 * (WIDTH / 16); i++) {
            int rows = i % (MET / 16), columns = i / (MET / 16);
            u32 b[4];
            load_matrices<false>(b, &of[16 * rows + LANE / 16 * 8 + LANE % 8][16 * columns + (LANE & 8)]);
            const u32 *upper = own.of[0] + 2 * columns, *lower = own.of[1] + 2 * columns;
            multiply(sums.of[2 * rows], upper, lower, b), multiply(sums.of[2 * rows + 1], upper, lower, b + 2);
        }
        return sums;
    }

    // Adds this tile's rows, each times a factor that is rounded to bf16.
    INLINE void add_to(Sums<WIDTH>& sums, const Sums<MET>& factors) const {
#pragma unroll
        for (int rows = 0; rows < MET / 16; rows++) {
            const float *left = factors.of[2 * rows], *right = factors.of[2 * rows + 1];
            u32 upper[2] = {round_pair(left[0], left[1]), round_pair(right[0], right[1])};
            u32 lower[2] = {round_pair(left[2], left[3]), round_pair(right[2], right[3])};
#pragma unroll
            for (int columns = 0; columns < WIDTH / 16; columns++) {
                u32 b[4];
                load_matrices<true>(b, &of[16 * rows + LANE % 16][16 * columns + LANE / 16 * 8]);
                multiply(sums.of[2 * columns], upper, lower, b),
                    multiply(sums.of[2 * columns + 1], upper, lower, b + 2);
            }
        }
    }
};

// Over the four lanes that share a row.
template <class Op> INLINE float row_reduce(float value, Op op) {
    value = op(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return op(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// use(keys, values, first) for each tile that the block's queries see.
template <class Use> INLINE void each_key_tile(const Attention& p, const Place& place, Use use) {
    __shared__ Tile keys, values;
    i64 stack = i64(place.head / p.group) * p.length * WIDTH;
#pragma unroll 1
    for (int first = max(place.first + 1 - p.window, 0) / MET * MET; first < min(place.first + OWN, p.length);
         first += MET) {
        __syncthreads();
        keys.load(p.k + stack, first, p.length), values.load(p.v + stack, first, p.length);
        __syncthreads();
        use(keys, values, first);
    }
}

KERNEL(128, WIDTH <= 64 ? 4 : 2) forward(Attention p) {
    Place place(p.length, true);
    i64 rows = i64(place.head) * p.length;
    Rows queries(p.q + rows * WIDTH, place, p.length);
    Sums<WIDTH> mixed;
    float largest[2] = {-3e38f, -3e38f}, total[2] = {};
    each_key_tile(p, place, [&](const Tile& keys, const Tile& values, int first) {
        Sums<MET> scores = keys.dots(queries);
        float before[2] = {largest[0], largest[1]}, shrink[2];
        scores.each([&](float& score, int half, int column, int) {
            if (!p.sees(place.position(half), first + column)) score = MINUS_INFINITY;
            largest[half] = fmaxf(largest[half], score);
        });
        for (int half = 0; half < 2; half++) {
            largest[half] = row_reduce(largest[half], Max());
            shrink[half] = __expf(before[half] - largest[half]), total[half] *= shrink[half];
        }
        scores.each([&](float& score, int half, int, int) { total[half] += score = __expf(score - largest[half]); });
        mixed.each([&](float& sum, int half, int, int) { sum *= shrink[half]; });
        values.add_to(mixed, scores);
    });
    for (int half = 0; half < 2; half++) {
        total[half] = row_reduce(total[half], Sum());
        if (LANE % 4 == 0 && place.position(half) < p.length)
            p.log_totals[rows + place.position(half)] = largest[half] + logf(total[half]);
        total[half] = 1 / total[half];
    }
    mixed.each([&](float& sum, int half, int, int) { sum *= total[half]; });
    mixed.write(p.mixed + rows * WIDTH, place, p.length);
}

KERNEL(128, WIDTH <= 64 ? 3 : 2) backward_queries(Attention p) {
    Place place(p.length, true);
    i64 rows = i64(place.head) * p.length;
    Rows queries(p.q + rows * WIDTH, place, p.length), d_mixed(p.d_mixed + rows * WIDTH, place, p.length);
    float log_total[2], mean[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        i64 row = rows + min(place.position(half), p.length - 1);
        float sum = 0;
#pragma unroll
        for (int block = 0; block < WIDTH / 8; block++) {
            float2 mixed = ((const float2*)(p.mixed + row * WIDTH))[4 * block + LANE % 4];
            u32 pair = d_mixed.of[half][block];
            sum += mixed.x * to_float(bf16(pair)) + mixed.y * to_float(bf16(pair >> 16));
        }
        mean[half] = row_reduce(sum, Sum()), log_total[half] = p.log_totals[row];
        if (LANE % 4 == 0 && place.position(half) < p.length) p.means[row] = mean[half];
    }
    Sums<WIDTH> d_q;
    each_key_tile(p, place, [&](const Tile& keys, const Tile& values, int first) {
        Sums<MET> scores = keys.dots(queries), d_weights = values.dots(d_mixed);
        scores.each([&](float& score, int half, int column, int i) {
            float weight = p.sees(place.position(half), first + column) ? __expf(score - log_total[half]) : 0;
            score = weight * (d_weights.of[i / 4][i % 4] - mean[half]);
        });
        keys.add_to(d_q, scores);
    });
    d_q.write(p.d_q + rows * WIDTH, place, p.length);
}

KERNEL(128, 2) backward_keys(Attention p) {
    __shared__ Tile queries, d_mixed;
    __shared__ float log_totals[MET], means[MET];
    Place place(p.length, false);
    i64 stack = i64(place.head) * p.length * WIDTH;
    Rows keys(p.k + stack, place, p.length), values(p.v + stack, place, p.length);
    Sums<WIDTH> d_k, d_v;
    int stop = min(place.first + OWN - 1 + p.window, p.length);
#pragma unroll 1
    for (int member = 0; member < p.group; member++) {
        i64 rows = i64(place.head * p.group + member) * p.length;
#pragma unroll 1
        for (int first = place.first; first < stop; first += MET) {
            __syncthreads();
            queries.load(p.q + rows * WIDTH, first, p.length), d_mixed.load(p.d_mixed + rows * WIDTH, first, p.length);
            if (int i = threadIdx.x; i < MET) {
                i64 row = rows + min(first + i, p.length - 1);
                log_totals[i] = p.log_totals[row], means[i] = p.means[row];
            }
            __syncthreads();
            Sums<MET> scores = queries.dots(keys), d_weights = d_mixed.dots(values);
            scores.each([&](float& score, int half, int column, int) {
                score = p.sees(first + column, place.position(half)) ? __expf(score - log_totals[column]) : 0;
            });
            d_mixed.add_to(d_v, scores);
            scores.each(
                [&](float& score, int, int column, int i) { score *= d_weights.of[i / 4][i % 4] - means[column]; });
            queries.add_to(d_k, scores);
        }
    }
    d_k.write(p.d_k + stack, place, p.length), d_v.write(p.d_v + stack, place, p.length);
}
