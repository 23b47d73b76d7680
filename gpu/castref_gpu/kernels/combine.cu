// combine.cuh's stage as a launch of its own.
#include "combine.cuh"

KERNEL(BOUND, 1) combine(Combination p) {
    KNOWN_FIELDS
    run_alone(p);
}
