// ffn.cuh's stage as a launch of its own.
#include "ffn.cuh"

KERNEL(BOUND, 1) feed_forward(FeedForward p) {
    KNOWN_FIELDS
    tallies::clear();
    run_alone(p);
    if (!is_fetcher()) tallies::hand_in(p.counts);
}
