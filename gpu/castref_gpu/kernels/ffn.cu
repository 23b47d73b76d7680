// ffn.cuh's stage as a launch of its own.
#include "ffn.cuh"

KERNEL(BOUND, 1) feed_forward(FeedForward p) {
    KNOWN_FIELDS
    run_alone(p);
}
