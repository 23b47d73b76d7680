// attention.cuh's stage as a launch of its own, in a step or for a long prompt.
#include "attention.cuh"

KERNEL(THREADS, 1024 / THREADS) attention(Attention p) {
    KNOWN_FIELDS
    release_next();
    work(p, Stage{int(blockIdx.x), shared_memory});
}
