// The gate-first feed-forward layer. A block owns a slice of the hidden units. It finds their gates, lists the units
// that some token needs, and reads only those rows of up and down, into partial sums of its own.
#include "dots.cuh"
#include "sums.cuh"

// An input-major gate is a stage of its own, which leaves these.
struct GateSums {
    const float* partials;  // (tokens, active, count, columns), or null
    INT count;
    INT columns;
    const float* column_scales;  // (columns,) or null
};

struct FeedForward {
    Input x;
    Input latent;  // LoPA's V x, or null values
    Matrix gate;   // null data if `gate_sums` has it
    GateSums gate_sums;
    Matrix up;  // null data in a two-matrix layer
    Matrix down;
    Warps gate_warps;
    Warps up_warps;
    SumShape shape;  // of `down`
    INT block_rows;  // at most `Units::ROWS`
    INT units;       // of the layer, or of one expert
    Mixture mixture;
    INT activation;
    INT up_activation;
    INT skip;
    INT ring_rows;
    Partials partials;
    u64* counts;                        // (tokens, COUNTS)
    const float* threshold;             // (d_ff,). All that follow may be null.
    const float* gate_bias;             // (d_ff,)
    const float* up_bias;               // (d_ff,)
    const float* input_threshold;       // (d_model,) site X
    const float* activation_threshold;  // (d_ff,) site G
    const float* product_threshold;     // (d_ff,) site P
    const Token* sink;                  // see `is_sink`
    Trace activation_trace;
    Trace product_trace;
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

// What the fetchers and the workers of a block both know.
struct UnitBlock {
    Turn turn;
    int start, first;  // its first unit: in its expert, and in the layer
    int count;
    LiveRows<Units> live;
    TiledRows<Units> tiled;
    bool is_tiled;       // whether `down` is
    bool lists_gates;    // whether the live gates make a list
    bool chooses_again;  // whether `down` has other rows than that list's

    INLINE UnitBlock(const FeedForward& p, const Stage& stage)
        : turn(p.mixture, p.x.tokens, stage),
          start(min(turn.block * p.block_rows, p.units)),
          first(max(turn.expert, 0) * p.units + start),
          count(turn.expert < 0 ? 0 : min(p.block_rows, p.units - start)),
          live(stage.memory),
          tiled(live.end()),
          is_tiled(QUANTISED && p.shape.tiled),
          lists_gates(p.skip && (p.up.data || !is_tiled)),
          chooses_again(p.skip && (is_tiled || (p.up.data && (p.product_threshold || p.up_activation != IDENTITY)))) {}

    INLINE int listed(const FeedForward& p) const { return p.skip ? live.count() : count; }
    INLINE SumPlan plan(const FeedForward& p) const {
        return SumPlan(p.shape, p.down.columns, count, p.skip && !is_tiled ? live.memory->places : nullptr, 0);
    }
};

INLINE void prefetch_vectors(const FeedForward& p, const Stage& stage) {
    if (stage.block == 0) prefetch_floats(p.x.gain, 0, p.x.size);
    if (stage.block == 0 && p.latent.values) prefetch_floats(p.latent.gain, 0, p.latent.size);
    if (p.mixture.chosen) return;
    int first = stage.block * p.block_rows, count = min(p.block_rows, p.units - first);
    const float* by_unit[] = {
        p.threshold, p.gate_bias, p.up_bias, p.activation_threshold, p.product_threshold, p.gate_sums.column_scales};
#pragma unroll
    for (const float* vector : by_unit) prefetch_floats(vector, first, count);
}

// Each matrix's rows are fetched as soon as they are known, so that they travel during the product before.
INLINE void fetch(const FeedForward& p, const Stage& stage, Ring& ring) {
    UnitBlock block(p, stage);
    if (block.turn.needless) return;
    const int* listed = p.skip ? block.live.memory->rows : nullptr;
    if (p.gate.data) fetch_dots(ring, Rows{p.gate, block.first, nullptr}, block.count, p.gate_warps);
    if (block.lists_gates) ring.await_choice(0);
    if (p.up.data) fetch_dots(ring, Rows{p.up, block.first, listed}, block.listed(p), p.up_warps);
    if (block.chooses_again) ring.await_choice(1);
    if constexpr (QUANTISED)
        if (block.is_tiled)
            return fetch_tiles(ring, Rows{p.down, block.first, nullptr}, block.plan(p), block.tiled, p.skip);
    fetch_sums(ring, Rows{p.down, block.first, listed}, block.plan(p));
}

// Leaves the sums in `dots`, as if `gate_warps.across` columns of warps had computed them.
INLINE void gather_gates(const FeedForward& p, const UnitBlock& block, const Dots& dots, const Stage& stage) {
    constexpr int ROUNDS = ALONE ? 10 : TOKENS == 2 ? 8 : 4;  // in flight together
    const GateSums& gate = p.gate_sums;
    int part = threadIdx.x / dots.room, unit = threadIdx.x % dots.room, parts = p.gate_warps.across;
    if (part >= parts || unit >= block.count) return;
    ByToken sums = {};
#pragma unroll 1
    for (int first = part; first < gate.count; first += ROUNDS * parts) {
        auto row = [&](int k) { return first + k / TOKENS * parts; };
        auto wanted = [&](int k) { return row(k) < gate.count && block.turn.serves(k % TOKENS); };
        Floats<1> loaded[ROUNDS * TOKENS];
        stage.receive(loaded, wanted, [&](int k) {
            return gate.partials + (block.turn.run(k % TOKENS) * gate.count + row(k)) * gate.columns + block.start +
                   unit;
        });
#pragma unroll
        for (int k = 0; k < ROUNDS * TOKENS; k++) sums.of[k % TOKENS] += loaded[k].of[0];
    }
    FOR_TOKENS(t) dots.at(part, t, unit) = sums.of[t];
}

// `values` are the factors of `down`, and `place` is the unit's in the list of live gates. Returns the rows read.
INLINE int add_down(const FeedForward& p, const UnitBlock& block, const float (&values)[Units::TURNS], int place,
                    const Stage& stage, Ring& ring) {
    bool needed = !p.skip && Units::row() < block.count;
    Units::each_token([&](int own, int) { needed |= values[own] != 0; });
    if constexpr (QUANTISED) {
        if (block.is_tiled) {
            block.tiled.set(needed, values);
            if (p.skip) ring.announce(1);
            sync_workers();
            sum_tiles(ring, block.plan(p), block.tiled, block.turn.block, block.turn, p.partials, stage);
            return block.tiled.count();
        }
    }
    if (block.chooses_again && block.live.count())
        place = block.live.list(needed);  // fetchers may still read an empty list
    if (block.chooses_again) ring.announce(1);
    block.live.set_factors(place, values);
    sync_workers();
    sum_rows(ring, block.plan(p), block.live.memory->factors, block.turn.block, block.turn, p.partials, stage);
    return block.listed(p);
}

INLINE void work(const FeedForward& p, const Stage& stage, Ring& ring) {
    UnitBlock block(p, stage);
    const Turn& turn = block.turn;
    if (turn.needless) return;
    bool lopa = p.latent.values;
    Staged x(p.down.columns, block.tiled.end()), gate_input(p.gate.columns, lopa ? x.end() : block.tiled.end());
    Dots dots((float*)gate_input.end(), p.block_rows);
    Unit unit;
    if (threadIdx.x / Units::ROWS < TOKENS && Units::row() < block.count) unit = Unit(p, block.first, block.start);
    stage.await_launch();

    bool served[Units::TURNS] = {}, sparsifies[Units::TURNS] = {};
    Units::each_token([&](int own, int t) {
        served[own] = unit.mine && turn.serves(t);
        sparsifies[own] = served[own] && p.input_threshold && !is_sink(p.sink, t);
    });
    Floats<1> bypassed[Units::TURNS];  // LoPA's G x
    auto bypasses = [&](int own) { return lopa && served[own]; };
    auto bypassed_at = [&](int own) { return p.x.of(Units::token(own)) + unit.column; };
    stage.ask(bypassed, bypasses, bypassed_at);
    x.fill(p.x, stage);
    if (lopa) gate_input.fill(p.latent, stage);
    stage.settle(bypassed, bypasses, bypassed_at);
    if (p.gate.data) sync_workers();  // otherwise the barrier of the empty product below does
    else gather_gates(p, block, dots, stage);
    dots.compute(ring, p.gate.data ? block.count : 0, p.gate_warps, gate_input);

    float values[Units::TURNS] = {};  // the activations, and then their products with `up`
    float scales[Units::TURNS] = {};  // of the input's norm
    bool listed = false;
    Units::each_token([&](int own, int t) {
        if (!served[own]) return;
        float product = dots.total(p.gate_warps.across, t, Units::row());
        scales[own] = x.norm.scale(p.x, t);
        float scale = lopa ? gate_input.norm.scale(p.latent, t) : p.gate.data ? scales[own] : unit.gate_scale;
        float added = sparsified(bypassed[own].of[0] * scales[own] * unit.gain, sparsifies[own] ? unit.at_input : 0);
        float g = fmaf(product, scale, __fadd_rn(lopa ? added : 0, unit.gate_bias));
        values[own] = sparsified(activate(p.activation, g, unit.threshold), sparsifies[own] ? unit.at_gate : 0);
        listed |= values[own] != 0;
        p.activation_trace.record(t, block.first + Units::row(), values[own]);
    });
    int place = block.lists_gates ? block.live.list(listed) : unit.mine ? Units::row() : -1;
    if (block.lists_gates) ring.announce(0);
    sync_workers();
    Units::each_token([&](int own, int t) {
        tallies::add_each(t, DEAD, served[own] && values[own] == 0, 1);
        served[own] &= values[own] != 0;
        if (served[own] && p.mixture.chosen) values[own] *= p.mixture.weights[t * p.mixture.stride + turn.expert];
    });

    int up_rows = p.up.data ? block.listed(p) : 0;
    if (p.up.data) {
        dots.compute(ring, up_rows, p.up_warps, x);
        Units::each_token([&](int own, int t) {
            if (!served[own]) return;
            float up = fmaf(dots.total(p.up_warps.across, t, place), scales[own], unit.up_bias);
            values[own] =
                sparsified(values[own] * activate(p.up_activation, up, 0), sparsifies[own] ? unit.at_product : 0);
        });
    }
    Units::each_token([&](int own, int t) {
        if (served[own]) p.product_trace.record(t, block.first + Units::row(), values[own]);
    });
    int down_rows = add_down(p, block, values, place, stage, ring);

    Units::each_token([&](int own, int t) { tallies::add_each(t, SPARED, served[own] && values[own] == 0, p.x.size); });
    if (threadIdx.x == THREADS - 1) {
        int gate_rows = p.mixture.chosen && p.gate.data ? block.count : 0;
        tallies::add(0, UP_ROWS, up_rows), tallies::add(0, DOWN_ROWS, down_rows);
        tallies::add(0, BYTES, (gate_rows + up_rows + down_rows) * p.down.row_bytes);
    }
}

#if !PERSISTENT
KERNEL(BOUND, 1) feed_forward(FeedForward p) {
    KNOWN_FIELDS
    tallies::clear();
    run_alone(p);
    if (!is_fetcher()) tallies::hand_in(p.counts);
}
#endif
