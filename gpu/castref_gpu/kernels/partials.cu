// partials.cuh's stage as a launch of its own. It is small, so that the next launch can already sit beside it.
#include "partials.cuh"

KERNEL(THREADS, ALONE ? 3 : 2) add_partials(PartialSums p) {
    KNOWN_FIELDS
    release_next();
    work(p, Stage{int(blockIdx.x), shared_memory});
}
