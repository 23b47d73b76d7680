// Fused kernels for activation sparsity at a layer's sites, as castref.train.ops defines it. A warp takes a row.
#include "quads.cuh"

template <class T> struct Sparsify {
    const T* x;              // (sequences * length, size)
    const float* threshold;  // (size,)
    INT rows;
    INT size;
    INT length;
    INT first_sparse;        // position
    T* out;                  // like x
    u64* live;               // (1,)

    INLINE void run() const {
        int count = 0;
        auto body = [&](auto w) {
            FOR_WARPS(row, rows) {
                bool sparse = row % length >= first_sparse;
                w.template along<4>(size, x + i64(row) * size, threshold)([&](int i, auto v) {
                    w.put(out + i64(row) * size, i, [&](int k) {
                        float value = sparse ? sparsified(v[0].of[k], v[1].of[k]) : v[0].of[k];
                        return count += value != 0, value;
                    });
                });
            }
        };
        in_fours(size, body, x, threshold, out);
        add_count(live, count);
    }
};

KERNEL(256, 4) sparsify(Sparsify<float> p) { p.run(); }
KERNEL(256, 4) sparsify_operand(Sparsify<bf16> p) { p.run(); }

template <class T> struct WhereLive {
    const T* values;    // (count,)
    const float* live;  // (count,)
    double dead;
    float* out;         // (count,)
    i64 count;

    INLINE void run() const {
        auto body = [&](auto w) {
            FOR_GRID(i, count / w.SIZE) {
                auto mask = w.get(values, i), kept = w.get(live, i);
                w.put(out, i, [&](int k) { return mask.of[k] != 0 ? kept.of[k] : float(dead); });
            }
        };
        in_fours(count, body, values, live, out);
    }
};

KERNEL(256, 4) where_live(WhereLive<float> p) { p.run(); }
KERNEL(256, 4) where_operand_live(WhereLive<bf16> p) { p.run(); }

struct Activate {
    const float* g;          // (rows, size)
    const float* threshold;  // (size,)
    INT size;
    INT activation;
    float* out;              // (rows, size)
};

KERNEL(256, 4) activate_rows(Activate p) {
    i64 row = i64(blockIdx.x) * p.size;
    auto load = [&](int i) { return float2{p.g[row + i], p.threshold[i]}; };
    across_block<6>(p.size, load, [&](int i, float2 v) { p.out[row + i] = activate(p.activation, v.x, v.y); });
}

// The gated product with the sites G and P, in one pass.
struct SparseGate {
    float* g;                           // (sequences * length, size); set to DEAD_GATE where G makes a zero
    const float* u;                     // like g
    const float* threshold;             // (size,)
    const float* activation_threshold;  // (size,)
    const float* product_threshold;     // (size,)
    INT rows;
    INT size;
    INT length;
    INT first_sparse;                   // position
    INT activation;
    INT up_activation;
    bf16* hidden;                       // like g
    u64* live;                          // (2,) at G and at P
};

KERNEL(256, 4) sparse_gate(SparseGate p) {
    int live_gates = 0, live_products = 0;
    auto body = [&](auto w) {
        with_activations(p.activation, p.up_activation, [&](auto activation, auto up_activation) {
            FOR_WARPS(row, p.rows) {
                i64 at = i64(row) * p.size;
                bool sparse = row % p.length >= p.first_sparse;
                w.template along<2>(p.size, p.g + at, p.u + at, p.threshold, p.activation_threshold,
                                    p.product_threshold)([&](int i, auto v) {
                    const float *u = v[1].of, *threshold = v[2].of, *at_g = v[3].of, *at_p = v[4].of;
                    auto g = v[0];
                    bool changed = false;
                    w.put(p.hidden + at, i, [&](int k) {
                        float whole = activation.value(g.of[k], threshold[k]);
                        float gated = sparse ? sparsified(whole, at_g[k]) : whole;
                        // rs+, rg+ and relu have no slope where they give zero, so those gates need no store.
                        if (gated == 0 && (whole != 0 || !has_threshold(activation.kind)))
                            g.of[k] = DEAD_GATE, changed = true;
                        bf16 rounded;
                        store(&rounded, gated * up_activation.value(u[k], 0));
                        float product = sparse ? sparsified(to_float(rounded), at_p[k]) : to_float(rounded);
                        live_gates += gated != 0, live_products += product != 0;
                        return product;
                    });
                    if (changed) w.put(p.g + at, i, [&](int k) { return g.of[k]; });
                });
            }
        });
    };
    in_fours(p.size, body, p.g, p.u, p.threshold, p.activation_threshold, p.product_threshold, p.hidden);
    add_count(p.live, live_gates), add_count(p.live + 1, live_products);
}
