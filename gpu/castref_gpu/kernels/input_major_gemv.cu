// The GEMV with a matrix that has a row for each input, at site A, O or X: an optional RMSNorm, the site's thresholds,
// and partial sums of the rows whose inputs are not zero.
#include "sums.cuh"

struct InputMajor {
    Input x;
    const float* thresholds;  // (size,)
    const Token* sink;        // see `is_sink`
    Matrix weights;           // a row for each input; in a mixture, for each expert in turn
    INT outputs;              // the weights that a zero spares
    SumShape shape;           // tiled exactly if the weights are quantised
    INT column_blocks;        // which share the same rows
    INT skip;
    Mixture mixture;
    Partials partials;
    u64* counts;  // (tokens, COUNTS)
    INT ring_rows;
    Trace trace;  // of the sparsified input
};

typedef Share<256> Inputs;

// What the fetchers and the workers of a block both know.
struct InputBlock {
    Turn turn;
    int row_block, first_strip;
    int start, count;  // of its inputs. The first is a multiple of 4.
    Norm norm;
    float* inputs;  // (TOKENS, Inputs::ROWS)
    TiledRows<Inputs> tiled;
    LiveRows<Inputs> live;  // in the same memory

    INLINE InputBlock(const InputMajor& p, const Stage& stage)
        : turn(p.mixture, p.x.tokens, stage),
          row_block(turn.block / p.column_blocks),
          first_strip(turn.block % p.column_blocks * p.shape.block_strips),
          start(row_block * p.shape.block_rows()),
          count(turn.expert < 0 ? 0 : min(p.shape.block_rows(), p.x.size - start)),
          norm(stage.memory),
          inputs((float*)norm.end()),
          tiled((float4*)(inputs + TOKENS * Inputs::ROWS)),
          live((float4*)(inputs + TOKENS * Inputs::ROWS)) {}

    INLINE SumPlan plan(const InputMajor& p) const {
        return SumPlan(p.shape, p.weights.columns, count, !QUANTISED && p.skip ? live.memory->places : nullptr,
                       first_strip);
    }
};

INLINE void prefetch_vectors(const InputMajor& p, const Stage& stage) {
    int start = stage.block % p.mixture.blocks / p.column_blocks * p.shape.block_rows();
    int count = min(p.shape.block_rows(), p.x.size - start);
    prefetch_floats(p.x.gain, start, count), prefetch_floats(p.thresholds, start, count);
}

INLINE void fetch(const InputMajor& p, const Stage& stage, Ring& ring) {
    InputBlock block(p, stage);
    if (block.turn.needless) return;
    Rows all{p.weights, max(block.turn.expert, 0) * p.x.size + block.start, nullptr};
    SumPlan plan = block.plan(p);
    if (p.skip) ring.await_choice(0);
    if constexpr (QUANTISED) fetch_tiles(ring, all, plan, block.tiled, p.skip);
    else fetch_sums(ring, Rows{p.weights, all.first, p.skip ? block.live.memory->rows : nullptr}, plan);
}

// Puts the block's inputs in shared memory. An RMSNorm needs all the others too. A barrier must follow.
INLINE void receive_inputs(const Input& x, const InputBlock& block, const Stage& stage) {
    constexpr int ROUNDS = TOKENS < 8 ? 2 : 1;  // in flight together
    int start = x.gain ? 0 : block.start, stop = x.gain ? x.size : block.start + block.count;
    ByToken squares = {};
#pragma unroll 1
    for (int first = start + 4 * threadIdx.x; first < stop; first += 4 * ROUNDS * THREADS) {
        auto column = [&](int k) { return first + k / TOKENS * 4 * THREADS; };
        Quad loaded[ROUNDS * TOKENS];
        stage.receive(
            loaded, [&](int k) { return column(k) < stop; }, [&](int k) { return x.of(k % TOKENS) + column(k); });
#pragma unroll
        for (int k = 0; k < ROUNDS * TOKENS; k++) {
            squares.of[k % TOKENS] = add_squares(squares.of[k % TOKENS], loaded[k]);
            if (int row = column(k) - block.start; row >= 0 && row < block.count)
                *(Quad*)(block.inputs + k % TOKENS * Inputs::ROWS + row) = loaded[k];
        }
    }
    if (x.gain) block.norm.give(squares);
}

INLINE void work(const InputMajor& p, const Stage& stage, Ring& ring) {
    InputBlock block(p, stage);
    const Turn& turn = block.turn;
    if (turn.needless) return;
    int row = Inputs::row(), input = block.start + row;
    bool mine = row < block.count, needed = mine && !p.skip, whole[Inputs::TURNS] = {};
    float gain = mine && p.x.gain ? p.x.gain[input] : 1, threshold = mine ? p.thresholds[input] : 0;
    stage.await_launch();
    Inputs::each_token([&](int own, int t) { whole[own] = turn.serves(t) && is_sink(p.sink, t); });
    receive_inputs(p.x, block, stage);
    sync_workers();

    float values[Inputs::TURNS] = {};
    Inputs::each_token([&](int own, int t) {
        float normed = block.inputs[t * Inputs::ROWS + row] * block.norm.scale(p.x, t) * gain;
        if (mine && turn.serves(t)) values[own] = sparsified(normed, whole[own] ? 0 : threshold);
        needed |= values[own] != 0;
    });
    bool fetched;
    if constexpr (QUANTISED) {
        block.tiled.set(needed, values);
        if (p.skip) ring.announce(0);
        sync_workers();
        fetched = block.tiled.is_needed(row);
        sum_tiles(ring, block.plan(p), block.tiled, block.row_block, turn, p.partials, stage);
    } else {
        int place = p.skip ? block.live.list(needed) : mine ? row : -1;
        if (p.skip) ring.announce(0);
        block.live.set_factors(place, values);
        sync_workers();
        fetched = place >= 0;
        sum_rows(ring, block.plan(p), block.live.memory->factors, block.row_block, turn, p.partials, stage);
    }
    if (block.first_strip > 0) return;
    Inputs::each_token([&](int own, int t) {
        if (p.trace.values && mine && turn.serves(t)) p.trace.record(t, input, values[own]);
    });
    Inputs::each_token(
        [&](int own, int t) { tallies::add_each(t, SPARED, mine && turn.serves(t) && values[own] == 0, p.outputs); });
    if (threadIdx.x < Inputs::ROWS) tallies::add_each(0, BYTES, fetched, p.weights.row_bytes);
}

#if !PERSISTENT
KERNEL(BOUND, 1) gemv(InputMajor p) {
    KNOWN_FIELDS
    tallies::clear();
    run_alone(p);
    if (!is_fetcher()) tallies::hand_in(p.counts);
}
#endif
