// project.cuh's stage as a launch of its own.
#include "project.cuh"

KERNEL(BOUND, 1) project(Projection p) {
    KNOWN_FIELDS
    run_alone(p);
}
