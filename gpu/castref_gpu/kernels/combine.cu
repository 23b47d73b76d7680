// The product at site A, O or X: an optional RMSNorm, the site's thresholds, and partial sums of the rows that are
// left.
#include "sums.cuh"

struct Combination {
    Input x;
    const float* thresholds;  // (size,)
    const Token* sink;        // see `passes_whole`
    Matrix weights;           // a row for each input; in a mixture, for each expert in turn
    INT outputs;              // the weights that a zero spares
    SumShape shape;
    INT column_blocks;  // which share the same rows
    INT skip;
    Mixture mixture;
    Partials partials;
    u64* counts;  // (tokens, COUNTS)
    INT depth;    // of the ring
};

typedef Share<256> Inputs;

KERNEL(BOUND, 1) combine(Combination p) {
    release_next();
    Ring ring(p.depth);
    Turn turn(p.mixture, p.x.tokens);
    if (turn.needless(p.mixture)) return;
    int block_rows = p.shape.warps.down * p.shape.part_rows, row_block = turn.block / p.column_blocks;
    int start = min(row_block * block_rows, p.x.size), count = turn.expert < 0 ? 0 : min(block_rows, p.x.size - start);
    int first = max(turn.expert, 0) * p.x.size + start, input = start + Inputs::row();
    int first_strip = turn.block % p.column_blocks * p.shape.block_strips;
    Norm norm(ring.end());
    LiveRows<Inputs> live(norm.end());
    const int *listed = p.skip ? live.memory->rows : nullptr, *places = p.skip ? live.memory->places : nullptr;
    if (is_fetcher()) {
        if (p.skip) ring.lists[0].await(0);
        fetch_sums(ring, Rows{p.weights, first, listed},
                   SumPlan(p.shape, p.weights.columns, count, places, first_strip));
        return finish_copies();
    }

    bool mine = Inputs::row() < count, needed = false;
    float gain = mine && p.x.gain ? p.x.gain[input] : 1, threshold = mine ? p.thresholds[input] : 0;
    await_previous();

    float values[Inputs::TURNS] = {};
    bool whole[Inputs::TURNS] = {};
    Inputs::each_token([&](int own, int t) {
        if (mine && turn.serves(t)) values[own] = p.x.of(t)[input], whole[own] = passes_whole(p.sink, t);
    });
    if (p.x.gain) {
        ByToken squares = {};
        struct Quads {
            float4 of[TOKENS];
        };
        auto load = [&](int i) {
            Quads quads;
            FOR_TOKENS(t) quads.of[t] = ((const float4*)p.x.of(t))[i];
            return quads;
        };
        constexpr int AT_ONCE = TOKENS < 4 ? 4 : 2;
        across_block<AT_ONCE>(p.x.stride / 4, load, [&](int, const Quads& quads) {
            FOR_TOKENS(t) squares.of[t] = add_squares(squares.of[t], quads.of[t]);
        });
        norm.give(squares);
        sync_workers();
    }
    Inputs::each_token([&](int own, int t) {
        bool served = mine && turn.serves(t);
        if (served) values[own] = thinned(values[own] * norm.scale(p.x, t) * gain, whole[own] ? 0 : threshold);
        needed |= values[own] != 0;
    });
    int place = p.skip ? live.list(needed) : mine ? Inputs::row() : -1;
    if (p.skip) ring.lists[0].arrive();
    live.set_factors(place, values);
    sync_workers();
    if (first_strip == 0) {
        Inputs::each_token([&](int own, int t) {
            tally(p.counts + t * COUNTS + SPARED, mine && turn.serves(t) && values[own] == 0, p.outputs);
        });
        if (threadIdx.x < Inputs::ROWS) tally(p.counts + BYTES, place >= 0, p.weights.row_bytes);
    }
    SumPlan plan(p.shape, p.weights.columns, count, places, first_strip);
    sum_rows(ring, plan, live.memory->factors, row_block, turn, p.partials);
}
