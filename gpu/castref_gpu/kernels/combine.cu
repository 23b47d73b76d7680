// combine.cuh's stage as a launch of its own.
#include "combine.cuh"

KERNEL(BOUND, 1) combine(Combination p) {
    KNOWN_FIELDS
    tallies::clear();
    run_alone(p);
    if (!is_fetcher()) tallies::hand_in(p.counts);
}
