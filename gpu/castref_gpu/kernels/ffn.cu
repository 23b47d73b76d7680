// The gate-first feed-forward layer. A block owns a slice of the hidden units. It finds their gates, lists the units
// that some token needs, and reads only those rows of up and down, into partial sums of its own.
#include "dots.cuh"
#include "sums.cuh"

// A gate whose rows are inputs is a launch of `combine`, which leaves these.
struct GateSums {
    const float* partials;       // (tokens, active, count, columns), or null
    INT count;
    INT columns;
    const float* column_scales;  // (columns,) or null
};

struct FeedForward {
    Input x;
    Input latent;                       // LoPA's V x, or null values
    Matrix gate;                        // null data if `gate_sums` has it
    GateSums gate_sums;
    Matrix up;                          // null data in a two-matrix layer
    Matrix down;
    Warps gate_warps;
    Warps up_warps;
    SumShape shape;                     // of `down`
    INT block_rows;                     // at most `Units::ROWS`
    INT units;                          // of the layer, or of one expert
    Mixture mixture;
    INT activation;
    INT up_activation;
    INT skip;
    INT depth;                          // of the ring
    Partials partials;
    u64* counts;                        // (tokens, COUNTS)
    const float* threshold;             // (d_ff,). All that follow may be null.
    const float* gate_bias;             // (d_ff,)
    const float* up_bias;               // (d_ff,)
    const float* input_threshold;       // (d_model,) site X
    const float* activation_threshold;  // (d_ff,) site G
    const float* product_threshold;     // (d_ff,) site P
    const Token* sink;                  // see `passes_whole`
};

typedef Share<128> Units;

// What a thread knows of its unit. A site that the layer lacks has thresholds of zero.
struct Unit {
    bool mine = false;
    int column;  // LoPA's G x gives unit i entry i modulo D of the input
    float threshold, gate_scale, gate_bias, up_bias, at_input, at_gate, at_product, gain;

    INLINE Unit() {}
    INLINE Unit(const FeedForward& p, int first, int first_in_expert)
        : mine(true), column(p.latent.values ? u32(first + Units::row()) % u32(p.x.size) : 0) {
        auto read = [&](const float* vector, int i, float absent) { return vector ? vector[i] : absent; };
        int own = first + Units::row();
        threshold = read(p.threshold, own, 0), gate_bias = read(p.gate_bias, own, 0), up_bias = read(p.up_bias, own, 0);
        at_gate = read(p.activation_threshold, own, 0), at_product = read(p.product_threshold, own, 0);
        at_input = read(p.input_threshold, column, 0), gain = read(p.x.gain, column, 1);
        gate_scale = read(p.gate_sums.column_scales, first_in_expert + Units::row(), 1);
    }
};

// Leaves the sums in `dots`, as if `gate_warps.across` columns of warps had computed them.
INLINE void gather_gates(const FeedForward& p, const Turn& turn, const Dots& dots, int first, int count) {
    const GateSums& sums = p.gate_sums;
    int part = threadIdx.x / dots.room, unit = threadIdx.x % dots.room, parts = p.gate_warps.across;
    if (part >= parts || unit >= count) return;
#pragma unroll 1
    for (int t = 0; t < TOKENS; t++) {
        const float* own = sums.partials + i64(turn.runs[t]) * sums.count * sums.columns + first + unit;
        float sum = 0;
        auto load = [&](int i) { return own[i * sums.columns]; };
        in_batches<10, int>(part, turn.serves(t) ? sums.count : 0, parts, load, [&](int, float v) { sum += v; });
        dots.at(part, t, unit) = sum;
    }
}

// Without a second source of zeros, `down` has the rows of `up`.
INLINE bool lists_twice(const FeedForward& p) {
    return p.skip && p.up.data && (p.product_threshold || p.up_activation != IDENTITY);
}

// Each matrix's rows are fetched as soon as they are known, so that they travel during the product before.
INLINE void fetch_units(const FeedForward& p, Ring& ring, const LiveRows<Units>& live, int first, int count) {
    const int *listed = p.skip ? live.memory->rows : nullptr, *places = p.skip ? live.memory->places : nullptr;
    if (p.gate.data) fetch_dots(ring, Rows{p.gate, first, nullptr}, count, p.gate_warps);
    if (p.skip) ring.lists[0].await(0);
    if (p.up.data) fetch_dots(ring, Rows{p.up, first, listed}, p.skip ? live.count() : count, p.up_warps);
    if (lists_twice(p)) ring.lists[1].await(0);
    fetch_sums(ring, Rows{p.down, first, listed}, SumPlan(p.shape, p.down.columns, count, places, 0));
    finish_copies();
}

KERNEL(BOUND, 1) feed_forward(FeedForward p) {
    release_next();
    Ring ring(p.depth);
    Turn turn(p.mixture, p.x.tokens);
    if (turn.needless(p.mixture)) return;
    int start = min(turn.block * p.block_rows, p.units), first = max(turn.expert, 0) * p.units + start;
    int count = turn.expert < 0 ? 0 : min(p.block_rows, p.units - start);
    LiveRows<Units> live(ring.end());
    if (is_fetcher()) return fetch_units(p, ring, live, first, count);

    bool lopa = p.latent.values;
    Staged x(p.down.columns, live.end()), gate_input(p.gate.columns, lopa ? x.end() : live.end());
    Dots dots((float*)gate_input.end(), p.block_rows);
    if (WARP == 0 && p.x.gain && blockIdx.x == 0) prefetch((const char*)p.x.gain, 4 * p.x.stride);
    if (WARP == 1 && lopa && blockIdx.x == 0) prefetch((const char*)p.latent.gain, 4 * p.latent.stride);
    await_previous();
    if (lopa) gate_input.fill(p.latent);
    if (!p.gate.data) gather_gates(p, turn, dots, start, count);
    x.fill(p.x);
    if (p.gate.data) sync_workers();  // otherwise the barrier of the empty product below does

    Unit unit;
    float values[Units::TURNS] = {};  // LoPA's G x at first, then the activations, and then their products with `up`
    float scales[Units::TURNS] = {};  // of the input's norm
    bool served[Units::TURNS] = {}, thins[Units::TURNS] = {}, needed = false;
    if (threadIdx.x / Units::ROWS < TOKENS && Units::row() < count) unit = Unit(p, first, start);
    Units::each_token([&](int own, int t) {
        served[own] = unit.mine && turn.serves(t);
        if (served[own] && lopa) values[own] = p.x.of(t)[unit.column];
        thins[own] = served[own] && p.input_threshold && !passes_whole(p.sink, t);
    });
    dots.compute(ring, p.gate.data ? count : 0, p.gate_warps, gate_input);

    Units::each_token([&](int own, int t) {
        if (!served[own]) return;
        float product = dots.total(p.gate_warps.across, t, Units::row());
        scales[own] = x.norm.scale(p.x, t);
        float scale = lopa ? gate_input.norm.scale(p.latent, t) : p.gate.data ? scales[own] : unit.gate_scale;
        float added = thinned(values[own] * scales[own] * unit.gain, thins[own] ? unit.at_input : 0);
        float g = fmaf(product, scale, __fadd_rn(lopa ? added : 0, unit.gate_bias));
        values[own] = thinned(activate(p.activation, g, unit.threshold), thins[own] ? unit.at_gate : 0);
        needed |= values[own] != 0;
    });
    int place = p.skip ? live.list(needed) : unit.mine ? Units::row() : -1;
    if (p.skip) ring.lists[0].arrive();
    sync_workers();
    Units::each_token([&](int own, int t) {
        tally(p.counts + t * COUNTS + DEAD, served[own] && values[own] == 0, 1);
        served[own] &= values[own] != 0;
        if (served[own] && p.mixture.chosen) values[own] *= p.mixture.weights[t * p.mixture.stride + turn.expert];
    });
    int up_rows = !p.up.data ? 0 : p.skip ? live.count() : count;

    if (p.up.data) {
        dots.compute(ring, up_rows, p.up_warps, x);
        needed = false;
        Units::each_token([&](int own, int t) {
            if (!served[own]) return;
            float lifted = fmaf(dots.total(p.up_warps.across, t, place), scales[own], unit.up_bias);
            values[own] = thinned(values[own] * activate(p.up_activation, lifted, 0), thins[own] ? unit.at_product : 0);
            needed |= values[own] != 0;
        });
        if (lists_twice(p) && up_rows) place = live.list(needed);  // the fetchers may still be reading an empty list
        if (lists_twice(p)) ring.lists[1].arrive();
    }
    live.set_factors(place, values);
    sync_workers();

    Units::each_token(
        [&](int own, int t) { tally(p.counts + t * COUNTS + SPARED, served[own] && values[own] == 0, p.x.size); });
    if (threadIdx.x == THREADS - 1) {
        i64 down_rows = p.skip ? live.count() : count, gate_rows = p.mixture.chosen && p.gate.data ? count : 0;
        atomicAdd(p.counts + UP_ROWS, u64(up_rows)), atomicAdd(p.counts + DOWN_ROWS, u64(down_rows));
        atomicAdd(p.counts + BYTES, u64((gate_rows + up_rows + down_rows) * p.down.row_bytes));
    }
    SumPlan plan(p.shape, p.down.columns, count, p.skip ? live.memory->places : nullptr, 0);
    sum_rows(ring, plan, live.memory->factors, turn.block, turn, p.partials);
}
