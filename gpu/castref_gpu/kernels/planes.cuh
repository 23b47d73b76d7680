// The arithmetic of a block's graded rows, each at its own depth: their sum, or their dot products with an input.
//
// The rows are listed by depth, and a batch is one strip of the next 16, 8 or 4 rows of a list. Each warp takes a run
// of the batches, and copies them for itself into a queue of QUEUE slots. Tensor cores multiply bytes. The sums are
// integers, so no bit depends on the order of a list.
#pragma once
#include "depths.cuh"

[[maybe_unused]] constexpr int PIECE_QUADS = 16, PLANE_STRIP_COLUMNS = STRIP_PIECES * PIECE_COLUMNS;
constexpr int LOAD_BYTES = 512, SLOT_BYTES = 4 * LOAD_BYTES;
[[maybe_unused]] constexpr int QUEUE_BYTES = WORKING_WARPS * QUEUE * SLOT_BYTES;
constexpr float MOST_FACTOR = 16383;  // so that the sum of a block's 1,024 rows fits 32 bits

#ifdef __CUDA_ARCH__
// Copies a piece to `place` with the bits of `flip` flipped, plus `offset`. Weights are read once a pass, so they are
// first to leave the L2 cache. With that hint, CUDA 13.0 makes an illegal instruction of an address that is a sum with
// a uniform register. The flip comes after any such sum.
INLINE void start_copy(bool wanted, char* place, u32 flip, int offset, const uint4* first, u32 index) {
    const uint4* source;
#if CACHED_WEIGHTS  // to time all but memory. With a prime, the rows stay unalike, and so the depths as they were.
    index %= 32749;
#endif
    asm("mad.wide.u32 %0, %1, 16, %2;" : "=l"(source) : "r"(index), "l"(first));
    u32 target = (u32(__cvta_generic_to_shared(place)) ^ flip) + offset;
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2; }" ::"r"(
            target),
        "l"(source), "l"(policy), "r"(u32(wanted)));
}
INLINE void close_copies() { asm volatile("cp.async.commit_group;"); }
// Until all but the latest so many closed groups of this thread's copies have landed.
template <int LEFT> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory"); }

// sums += a b, for a (16, 32) and b (32, 8) of signed bytes. Lane 4 g + q holds quad q of row g of a, of row g + 8,
// and then their quads q + 4; those two quads of column g of b; and columns 2 q and 2 q + 1 of those rows of the sums.
INLINE void multiply_bytes(int (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#else
using shim::start_copy, shim::close_copies, shim::await_copies, shim::multiply_bytes;
#endif

// A block's rows, by depth. Their memory starts as zeros, which stand for no row.
struct Lists {
    int* counts;  // (DEPTHS,), and then the bits of the largest factor
    int room;     // a multiple of 16

    INLINE Lists(float4* memory, int rows) : counts((int*)memory), room((rows + 15) / 16 * 16) {}
    // The bits of each row's factor in a sum, or its place among the dot products, counted from 1.
    INLINE u32* held(int depth) const { return (u32*)counts + 4 + (depth - 1) * room; }
    // For each batch, row of a set and load: where the plane starts, in pieces and counted from 1.
    INLINE u32* starts() const { return held(DEPTHS + 1); }
    INLINE int first_batch(int depth) const { return ((1 << (depth - 1)) - 1) * (room / 16); }
    INLINE float4* end() const { return (float4*)(starts() + 16 * first_batch(DEPTHS + 1)); }

    INLINE void put(const Planes& planes, int depth, int index, int row, u32 value) const {
        int k = depth - 1, within = index & (15 >> k);
        u32* own = starts() + 16 * (first_batch(depth) + (index >> (4 - k))) + within % 4 * 4 + within / 4 * depth;
#pragma unroll
        for (int plane = 0; plane < DEPTHS; plane++)
            if (plane < depth) own[plane] = 1 + u32(row) * planes.row_stride + u32(plane) * planes.plane_stride;
        held(depth)[index] = value;
    }

    // A whole warp calls this. A barrier must follow the last.
    INLINE void add(const Planes& planes, int depth, int row, u32 value) const {
        u32 odd = __ballot_sync(ALL_LANES, depth & 1), deep = __ballot_sync(ALL_LANES, depth & 2);
        auto at_depth = [&](int depth) { return (depth & 1 ? odd : ~odd) & (depth & 2 ? deep : ~deep); };
        int first = LANE < DEPTHS ? atomicAdd(counts + LANE, __popc(at_depth(LANE + 1))) : 0;
        int largest = __reduce_max_sync(ALL_LANES, int(value & 0x7FFFFFFF));  // NaN is above all
        if (LANE == 0) atomicMax(counts + DEPTHS, largest);
        first = __shfl_sync(ALL_LANES, first, max(depth - 1, 0));
        if (depth) put(planes, depth, first + __popc(at_depth(depth) & ((1u << LANE) - 1)), row, value);
    }

    INLINE int rows() const { return counts[0] + counts[1] + counts[2]; }
    INLINE int planes() const { return counts[0] + 2 * counts[1] + 3 * counts[2]; }
    INLINE float largest() const { return __uint_as_float(max(u32(counts[DEPTHS]), __float_as_uint(1e-30f))); }
    // What makes the factors whole numbers, and what undoes that.
    INLINE float raising() const { return __fdividef(MOST_FACTOR, largest()); }
    INLINE float lowering() const { return __fmul_rn(largest(), 1 / MOST_FACTOR); }
};

// A barrier must follow.
INLINE void clear(void* start, const void* stop) {
    for (int first = 0, quads = (const Quad*)stop - (Quad*)start; first < quads; first += THREADS)
        if (first + threadIdx.x < quads) ((Quad*)start)[first + threadIdx.x] = {};
}

// What a block reads.
struct Reading {
    Planes planes;  // from its expert's first row, and its own first strip
    int pieces;     // of a row, from there
    Lists lists;
    char* queue;

    INLINE Reading(const Graded& matrix, int expert, int first_strip, int strips, const Lists& lists, float4* queue)
        : planes(matrix.planes),
          pieces(min(strips * STRIP_PIECES, matrix.pieces() - first_strip * STRIP_PIECES)),
          lists(lists),
          queue((char*)queue) {
        planes.data = planes.at(expert * matrix.rows, 0, first_strip * STRIP_PIECES);
    }
    INLINE int strips() const { return (pieces + STRIP_PIECES - 1) / STRIP_PIECES; }

    // For a dense pass: brings in the planes that a row's depth leaves out.
    INLINE void read_the_rest(int row, int depth) const {
#pragma unroll 1
        for (int i = depth * strips(); i < DEPTHS * strips(); i++)
            prefetch_line(planes.at(row, i / strips(), i % strips() * STRIP_PIECES));
    }
};

// A slot has up to four loads, each of one plane of a set of four rows. A row's pieces are shuffled, so that the same
// piece of four rows lies in different banks.
INLINE int place_in_slot(int load, int row, int piece) {
    return load * LOAD_BYTES + row * 128 + (piece ^ 2 * row) * 16;
}

template <int DEPTH> struct Batch {
    static constexpr int TURNS = DEPTH == 3 ? 1 : 2;
    const char* slot;
    const u32* held;  // see `Lists`. Rows that it lacks are stale.

    // A turn is two loads, or all three. These are the sets of rows that its two sets of quads belong to.
    INLINE static int set_of(int turn, int which) { return DEPTH == 1 ? 2 * turn + which : turn; }

    // use(word, its two sets of quads) for each word of that row and piece.
    template <class Use> INLINE void each_word(int turn, int row, int piece, Use use) const {
        constexpr int LOADS = DEPTH == 3 ? 3 : 2;
        struct alignas(16) Piece {
            u32 words[4];
        } pieces[LOADS];
#pragma unroll
        for (int k = 0; k < LOADS; k++) pieces[k] = *(const Piece*)(slot + place_in_slot(2 * turn + k, row, piece));
#pragma unroll
        for (int word = 0; word < 4; word++) {
            u32 words[LOADS], sets[2][4];
#pragma unroll
            for (int k = 0; k < LOADS; k++) words[k] = pieces[k].words[word];
            decode_levels<DEPTH>(words, sets), use(word, sets);
        }
    }
};

// A warp's run of the batches. They go by strip, and then from the deepest list to the shallowest.
struct Queue {
    const Reading& reading;
    int firsts[DEPTHS], batches = 0;  // each list's first batch, and all of a strip
    int skips[DEPTHS];                // from those numbers to the batches' places in `Lists::starts`
    char* slots;
    struct Cursor {
        int strip, batch, left, slot;

        INLINE void advance() {
            batch++, left--, slot = slot + SLOT_BYTES < QUEUE * SLOT_BYTES ? slot + SLOT_BYTES : 0;
        }
    } fetched, used;

    // It starts the first copies.
    INLINE Queue(const Reading& reading) : reading(reading) {
        u32 warp = __shfl_sync(ALL_LANES, WARP, 0);  // which tells the compiler that no branch divides the warp
#pragma unroll
        for (int k = DEPTHS - 1; k >= 0; k--) {
            firsts[k] = batches, skips[k] = reading.lists.first_batch(k + 1) - batches;
            batches += (reading.lists.counts[k] + (15 >> k)) >> (4 - k);
        }
        u32 total = batches * reading.strips(), first = total * warp / WORKING_WARPS;
        int strip = __fdividef(first + 0.5f, max(batches, 1));
        fetched = used = {strip, int(first - strip * batches), int(total * (warp + 1) / WORKING_WARPS - first), 0};
        slots = reading.queue + warp * QUEUE * SLOT_BYTES;
#pragma unroll 1
        for (int i = 1; i < QUEUE && used.left; i++) fetch();
    }

    INLINE void fetch() {
        if (int batch = fetched.batch; fetched.left > 0) {
            batch += batch < firsts[1] ? skips[2] : batch < firsts[0] ? skips[1] : skips[0];
            uint4 own = ((const uint4*)reading.lists.starts())[4 * batch + LANE / 8];
            u32 starts[4] = {own.x, own.y, own.z, own.w};
            u32 along = u32(fetched.strip) * reading.planes.strip_stride + LANE % 8 - 1;
            bool inside = fetched.strip * STRIP_PIECES + LANE % 8 < reading.pieces;
#pragma unroll
            for (int load = 0; load < 4; load++)
                start_copy(inside && starts[load], slots + fetched.slot + 16 * LANE, LANE / 8 * 32, load * LOAD_BYTES,
                           reading.planes.data, along + starts[load]);
            fetched.advance();
            if (fetched.batch == batches) fetched.batch = 0, fetched.strip++;
        }
        close_copies();
    }

    template <int DEPTH, class Use> INLINE void use_list(int stop, Use use) {
        stop = min(stop, used.batch + used.left);
#pragma unroll 1
        for (; used.batch < stop; used.advance()) {
            fetch(), await_copies<QUEUE - 1>(), __syncwarp();
            use(Batch<DEPTH>{slots + used.slot,
                             reading.lists.held(DEPTH) + (used.batch - firsts[DEPTH - 1]) * (32 >> DEPTH)});
            __syncwarp();
        }
    }

    // Calls work(strip) for each strip of the run. That must call `each_batch`.
    template <class Work> INLINE void each_strip(Work work) {
#pragma unroll 1
        for (; used.left; used.strip++, used.batch = 0) work(used.strip);
    }
    template <class Use> INLINE void each_batch(Use use) {
        use_list<3>(firsts[1], use), use_list<2>(firsts[0], use), use_list<1>(batches, use);
    }
};

// Adds the listed rows, each times its factor as a whole number, to a spread row. All workers call it.
//
// A quad has four columns of one row, where the tensor cores expect four terms of one sum. So each of its bytes meets
// the factor in columns of its own: one for the factor's low byte, and one for its high byte.
NOT_INLINE void sum_planes(Reading reading, int* row) {
    __builtin_assume(__isShared(reading.queue)), __builtin_assume(__isShared(reading.lists.counts));
    __builtin_assume(__isShared(row));
    Queue queue(reading);
    float raising = reading.lists.raising();
    // Adding this leaves the whole number in the float's low bits, with the low byte's carry for the high byte's lanes.
    float rounding = LANE / 4 % 2 ? 0x1.8p23f + 128 : 0x1.8p23f;
    u32 own_byte = 0x4444 ^ (4 ^ LANE / 4 % 2) << LANE / 8 * 4;
    queue.each_strip([&](int strip) {
        int sums[PIECE_QUADS / 2][4] = {};
        queue.each_batch([&](const auto& batch) {
            auto operand = [&](int set) {
                float factor = __uint_as_float(batch.held[4 * set + LANE % 4]);
                u32 whole = __float_as_uint(__fadd_rn(__fmul_rn(factor, raising), rounding));
                return pick_bytes(whole, 0, own_byte);
            };
#pragma unroll
            for (int turn = 0; turn < batch.TURNS; turn++) {
                u32 first = operand(batch.set_of(turn, 0)), second = operand(batch.set_of(turn, 1));
                batch.each_word(turn, LANE % 4, LANE / 4, [&](int word, const u32(&sets)[2][4]) {
#pragma unroll
                    for (int k = 0; k < 4; k += 2) {
                        u32 levels[4] = {sets[0][k], sets[0][k + 1], sets[1][k], sets[1][k + 1]};
                        multiply_bytes(sums[2 * word + k / 2], levels, first, second);
                    }
                });
            }
        });
        int piece = strip * STRIP_PIECES + LANE / 4;
        if (piece >= reading.pieces) return;
        int* own = row + spread(piece * PIECE_COLUMNS + column_in_piece(0, LANE % 4));
#pragma unroll
        for (int quad = 0; quad < PIECE_QUADS; quad++) {
            const int* bytes = sums[quad / 2] + quad % 2 * 2;
            atomicAdd(own + column_in_piece(quad, 0), bytes[0] + 256 * bytes[1]);
        }
    });
}

// The rotated input of an output-major matrix, as whole numbers of four signed bytes. So it is as good as unrounded.
struct Digits {
    uint4* words;  // (strips, PIECE_QUADS, STRIP_PIECES): for each quad of columns, a word of each of their bytes

    // What a whole number stands for, before the norm's scale. No value is larger than the input is long.
    INLINE static float step(const Probed& probed) { return fmaf(probed.length(), 0x1p-30f, 1e-30f); }
    INLINE static float unit(const Probed& probed) { return __fmul_rn(step(probed), probed.norm()); }

    // `row` is spread, and holds the input times the column scales. All workers call this, and a barrier must follow.
    INLINE Digits(const Graded& matrix, const Probed& probed, float* row, const float* table, float4* memory, int token,
                  int first_traced, const Trace& trace)
        : words((uint4*)memory) {
        const Rotation& rotation = matrix.rotation;
        float raising = __fdividef(rotation.gain(), step(probed));
        hadamard<false>(row, rotation.size, rotation.part());
#pragma unroll 1
        FOR_THREADS(i, matrix.strips() * PIECE_QUADS * STRIP_PIECES) {
            int piece = i / (PIECE_QUADS * STRIP_PIECES) * STRIP_PIECES + i % STRIP_PIECES;
            u32 bytes[4] = {};
#pragma unroll
            for (int j = 0; j < 2 && piece < matrix.pieces(); j++) {
                int column = piece * PIECE_COLUMNS + column_in_piece(i / STRIP_PIECES % PIECE_QUADS, j);
                Floats<2> pair = rotation.across<2>(row, table, column);
#pragma unroll
                for (int k = 0; k < 2; k++) {
                    bytes[j + 2 * k] = (__float2int_rn(__fmul_rn(pair.of[k], raising)) + 0x808080) ^ 0x808080;
                    trace.record(token, first_traced + column + k, pair.of[k] * rotation.gain() * probed.norm());
                }
            }
            u32 low[2] = {__byte_perm(bytes[0], bytes[1], 0x5140), __byte_perm(bytes[2], bytes[3], 0x5140)};
            u32 high[2] = {__byte_perm(bytes[0], bytes[1], 0x7362), __byte_perm(bytes[2], bytes[3], 0x7362)};
            words[i] = {__byte_perm(low[0], low[1], 0x5410), __byte_perm(low[0], low[1], 0x7632),
                        __byte_perm(high[0], high[1], 0x5410), __byte_perm(high[0], high[1], 0x7632)};
        }
    }
};

// Sets (strips, room) `dots`: each strip's share of each listed row's product with `Digits`. All workers call it.
//
// A row of the tensor cores is half a strip of a row. Each half has four columns of the other operand, one for each
// byte of the input, and the other half's are wasted on it.
INLINE void dot_planes(Queue& queue, const uint4* digits, float* dots) {
    const Reading& reading = queue.reading;
    queue.each_strip([&](int strip) {
        const u32* own = (const u32*)(digits + strip * PIECE_QUADS * STRIP_PIECES + LANE / 16 * 4 + LANE % 4);
        u32 input[PIECE_QUADS];
#pragma unroll
        for (int quad = 0; quad < PIECE_QUADS; quad++) input[quad] = own[quad * 4 * STRIP_PIECES + LANE / 4 % 4];
        queue.each_batch([&](const auto& batch) {
#pragma unroll
            for (int turn = 0; turn < batch.TURNS; turn++) {
                int sums[4] = {};
                batch.each_word(turn, LANE / 8, LANE % 8, [&](int word, const u32(&sets)[2][4]) {
#pragma unroll
                    for (int k = 0; k < 4; k += 2) {
                        u32 levels[4] = {sets[0][k], sets[1][k], sets[0][k + 1], sets[1][k + 1]};
                        multiply_bytes(sums, levels, input[4 * word + k], input[4 * word + k + 1]);
                    }
                });
                int of_set[2] = {sums[0] + 256 * sums[1], sums[2] + 256 * sums[3]};
                bool apart = batch.set_of(turn, 0) != batch.set_of(turn, 1);
#pragma unroll
                for (int k = 0; k <= apart; k++) {
                    float dot = __fmul_rn(apart ? of_set[k] : of_set[0] + of_set[1], LANE % 2 ? 65536 : 1);
                    dot += __shfl_xor_sync(ALL_LANES, dot, 1), dot += __shfl_xor_sync(ALL_LANES, dot, 6);
                    if (u32 place = batch.held[4 * batch.set_of(turn, k) + LANE / 8]; LANE % 8 == 0 && place)
                        dots[strip * reading.lists.room + place - 1] = dot;
                }
            }
        });
    });
}

// After a barrier: the product of the row at that place.
INLINE float total_dot(const Reading& reading, const float* dots, int place) {
    float total = 0;
#pragma unroll 8
    for (int strip = 0; strip < reading.strips(); strip++) total += dots[strip * reading.lists.room + place];
    return total;
}
