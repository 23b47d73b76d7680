// Gives the buffers of the persistent kernel the tags that its first layer expects; see stage.cuh.
#include "common.cuh"

struct Tagged {
    uint4* quads;
    i64 count;
    i64 tag;
    i64 keep;  // 1 if it holds the first layer's input
};

struct Retag {
    const Tagged* buffers;  // (count,)
    INT count;
};

KERNEL(512, 2) retag(Retag p) {
    release_next();
    await_previous();
#pragma unroll 1
    for (int index = 0; index < p.count; index++) {
        Tagged buffer = p.buffers[index];
        u32 tag = buffer.tag;
        FOR_GRID(i, buffer.count) {
            uint4 v = buffer.keep ? buffer.quads[i] : uint4{};
            buffer.quads[i] = uint4{v.x & ~1u | tag, v.y & ~1u | tag, v.z & ~1u | tag, v.w & ~1u | tag};
        }
    }
}
