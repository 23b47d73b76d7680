// The trainer's kernels do little to each value, so one load and one index for every value would bound them. They take
// four neighbours at once where the arrays allow it, and otherwise one.
#pragma once
#include "common.cuh"

template <class T, int N> struct alignas(sizeof(T) * N) Values {
    T of[N];
};

template <int N> struct Width {
    static constexpr int SIZE = N;
    typedef Values<float, N> Floats;

    // Values N * i and on.
    template <class T> INLINE static Floats get(const T* array, i64 i) {
        Values<T, N> stored = ((const Values<T, N>*)array)[i];
        return each([&](int k) { return to_float(stored.of[k]); });
    }

    // Stores value(k) for k < N.
    template <class T, class Value> INLINE static void put(T* array, i64 i, Value value) {
        Values<T, N> stored;
#pragma unroll
        for (int k = 0; k < N; k++) store(stored.of + k, value(k));
        ((Values<T, N>*)array)[i] = stored;
    }

    template <class Value> INLINE static Floats each(Value value) {
        Floats values;
#pragma unroll
        for (int k = 0; k < N; k++) values.of[k] = value(k);
        return values;
    }

    // Gives a function that calls use(i, values) for this lane's share of a row. values[j] comes from the j-th array.
    template <int IN_FLIGHT, class... T> INLINE static auto along(int size, const T*... arrays) {
        struct Loaded {
            Floats of[sizeof...(T)];
        };
        return [=](auto use) {
            auto load = [&](int i) { return Loaded{get(arrays, i)...}; };
            across_warp<IN_FLIGHT>((size + N - 1) / N, load, [&](int i, const Loaded& loaded) { use(i, loaded.of); });
        };
    }
};

// body(Width<4>()) if rows of that size of all those arrays can be read in fours, and else body(Width<1>()).
template <class Body, class... T> INLINE void in_fours(i64 size, Body body, const T*... arrays) {
    if (size % 4 == 0 && ((u64(arrays) % (4 * sizeof(T)) == 0) && ...)) body(Width<4>());
    else body(Width<1>());
}

INLINE float slope(int kind, float g, float threshold) {
    if (has_threshold(kind) && g <= threshold) return 0;
    if (kind == IDENTITY || kind == RELU) return 1;
    if (kind == GELU) return 0.5f * erfcf(g * -0.70710678f) + 0.39894228f * g * expf(-0.5f * g * g);
    bool cubic = is_tanh_gelu(kind);
    float factor = __fdividef(1, 1 + __expf(cubic ? -1.59576912f * g * (1 + 0.044715f * g * g) : -g));
    return factor * (1 + (cubic ? 1.59576912f * g * (1 + 0.134145f * g * g) : g) * (1 - factor));
}

template <int KIND> struct KnownActivation {
    static constexpr int kind = KIND;
    INLINE float value(float g, float threshold) const { return activate(KIND, g, threshold); }
    INLINE float slope_at(float g, float threshold) const { return slope(KIND, g, threshold); }
};

// Inlined, these would make the compiler write each loop out for every pair of activations.
struct AnyActivation {
    int kind;
    __device__ __noinline__ static float call(bool derived, int kind, float g, float threshold) {
        return derived ? slope(kind, g, threshold) : activate(kind, g, threshold);
    }
    INLINE float value(float g, float threshold) const { return call(false, kind, g, threshold); }
    INLINE float slope_at(float g, float threshold) const { return call(true, kind, g, threshold); }
};

// body(activation, up_activation), where the usual ones are known, which spares each value their branches.
template <class Body> INLINE void with_activations(int activation, int up_activation, Body body) {
    if (up_activation != IDENTITY) body(AnyActivation{activation}, AnyActivation{up_activation});
    else if (activation == RS_PLUS) body(KnownActivation<RS_PLUS>(), KnownActivation<IDENTITY>());
    else if (activation == SILU) body(KnownActivation<SILU>(), KnownActivation<IDENTITY>());
    else body(AnyActivation{activation}, KnownActivation<IDENTITY>());
}

// Adds values to a running sum of exponentials, which is kept relative to the largest so far.
template <class W> INLINE void add_exponentials(W w, typename W::Floats values, float& largest, float& total) {
    float before = largest;
    w.each([&](int k) { return largest = fmaxf(largest, values.of[k]); });
    total *= __expf(before - largest);
    w.each([&](int k) { return total += __expf(values.of[k] - largest); });
}

// Adds all threads' counts to a total.
INLINE void add_count(u64* total, int count) {
    count = block_reduce(count, Sum());
    if (threadIdx.x == 0) atomicAdd(total, u64(count));
}
