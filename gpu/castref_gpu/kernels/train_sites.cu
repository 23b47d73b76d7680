// Fused twins of what a thinned model does at its sites, from castref.train.ops. A block takes a row.
#include "common.cuh"

template <class T> struct Thin {
    const T* x;              // (sequences * length, size)
    const float* threshold;  // (size,)
    INT size;
    INT length;
    INT first_thinned;       // position
    T* out;                  // like x
    u64* live;               // (1,)

    INLINE void run() const {
        i64 row = i64(blockIdx.x) * size;
        bool thins = int(blockIdx.x % length) >= first_thinned;
        int count = 0;
        auto load = [&](int i) { return float2{to_float(x[row + i]), threshold[i]}; };
        across_block<6>(size, load, [&](int i, float2 v) {
            float value = thins ? thinned(v.x, v.y) : v.x;
            store(out + row + i, value);
            count += value != 0;
        });
        count = block_reduce(count, Sum());
        if (threadIdx.x == 0) atomicAdd(live, u64(count));
    }
};

KERNEL(256, 4) thin(Thin<float> p) { p.run(); }
KERNEL(256, 4) thin_operand(Thin<bf16> p) { p.run(); }

template <class T> struct WhereLive {
    const T* values;    // (count,)
    const float* live;  // (count,)
    double dead;
    float* out;         // (count,)
    i64 count;

    INLINE void run() const {
        auto load = [&](i64 i) { return float2{to_float(values[i]), live[i]}; };
        across_grid<6>(count, load, [&](i64 i, float2 v) { out[i] = v.x != 0 ? v.y : float(dead); });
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
struct ThinnedGate {
    float* g;                           // (sequences * length, size); set to DEAD_GATE where G makes a zero
    const float* u;                     // like g
    const float* threshold;             // (size,)
    const float* activation_threshold;  // (size,)
    const float* product_threshold;     // (size,)
    INT size;
    INT length;
    INT first_thinned;                  // position
    INT activation;
    INT up_activation;
    bf16* hidden;                       // like g
    u64* live;                          // (2,) at G and at P
};

KERNEL(256, 4) thinned_gate(ThinnedGate p) {
    i64 row = i64(blockIdx.x) * p.size;
    bool thins = int(blockIdx.x % p.length) >= p.first_thinned;
    int live_gates = 0, live_products = 0;
    struct Unit {
        float g, u, threshold, at_g, at_p;
    };
    auto load = [&](int i) {
        return Unit{p.g[row + i], p.u[row + i], p.threshold[i], p.activation_threshold[i], p.product_threshold[i]};
    };
    across_block<3>(p.size, load, [&](int i, Unit v) {
        float whole = activate(p.activation, v.g, v.threshold), gated = thins ? thinned(whole, v.at_g) : whole;
        // rs+, rg+ and relu have no slope where they give zero, so those gates need no store.
        if (gated == 0 && (whole != 0 || !has_threshold(p.activation))) p.g[row + i] = DEAD_GATE;
        bf16 rounded;
        store(&rounded, gated * activate(p.up_activation, v.u, 0));
        float product = thins ? thinned(to_float(rounded), v.at_p) : to_float(rounded);
        store(p.hidden + row + i, product);
        live_gates += gated != 0, live_products += product != 0;
    });
    live_gates = block_reduce(live_gates, Sum()), live_products = block_reduce(live_products, Sum());
    if (threadIdx.x == 0) atomicAdd(p.live, u64(live_gates)), atomicAdd(p.live + 1, u64(live_products));
}
