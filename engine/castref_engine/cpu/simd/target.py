"""The few facts about a processor that shape the kernels."""

from dataclasses import dataclass, replace

from castref_engine.cpu.simd import processor


@dataclass(frozen=True)
class Target:
    name: str
    lanes: int  # 32-bit lanes of a vector
    registers: int
    byte_dot: str  # how four byte products are added into a lane: "vnni", "maddubs", "sdot" or "shifts"
    pair_dot: bool = False  # whether two bf16 products can be added into a lane, at twice the rate of floats
    matrix_dot: bool = False  # whether one instruction multiplies 2 by 8 bytes with 8 by 2
    wide_lookup: bool = False  # whether one instruction looks bytes up in a table of 64
    # Whether to prefetch streams into L1, and not L2. Intel's L1 has few miss buffers, and AMD's more than its L2.
    streams_to_l1: bool = False
    features: str = ""  # LLVM's, where they are more than Numba knows of

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def signed_codes(self) -> bool:
        """Whether byte products take signed weight codes. x86 multiplies unsigned bytes by signed ones instead."""
        return self.byte_dot in ("sdot", "shifts")

    @property
    def short_sums(self) -> bool:
        """Whether byte products are added quickest in 16 bits."""
        return self.byte_dot in ("maddubs", "shifts")


def target_for(features: str) -> Target:
    """The best target for LLVM's feature list, such as ``+avx2,-avx512f``."""
    has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    target = replace(_by_instructions(has), streams_to_l1="sse4a" in has)  # which only AMD's processors have
    if target.byte_dot == "sdot":
        return replace(target, wide_lookup=True, features=features)
    return replace(target, wide_lookup=target.lanes == 16 and "avx512vbmi" in has)


def _by_instructions(has: set[str]) -> Target:
    if {"avx512f", "avx512bw"} <= has:
        if {"avx512vnni", "avx512bf16"} <= has:
            return Target("avx512-bf16", 16, 32, "vnni", pair_dot=True)
        if "avx512vnni" in has:
            return Target("avx512-vnni", 16, 32, "vnni")
        return Target("avx512", 16, 32, "maddubs")
    if "avx2" in has:
        return Target("avx2-vnni", 8, 16, "vnni") if "avxvnni" in has else Target("avx2", 8, 16, "maddubs")
    if {"dotprod", "i8mm"} <= has:
        return Target("neon-i8mm", 4, 32, "sdot", matrix_dot=True)
    if "dotprod" in has:
        return Target("neon-dot", 4, 32, "sdot")
    return Target("generic", 4, 16, "shifts")


HOST = target_for(processor.features())
