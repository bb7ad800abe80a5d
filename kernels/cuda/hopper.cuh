/* Hopper's asynchronous units: barriers in shared memory, the tensor copy engine, and wgmma. For sm_90a. */
#pragma once

#include "kernels/cuda/mma.cuh"

#include <cuda.h>

namespace moe
{

constexpr int warpgroup_threads = 4 * warp_size;

/* The unit in which operands lie in shared memory: 64 lines of 64 reals, permuted as shared_tile<64> is. */
constexpr int box_size = 64;
constexpr int box_bytes = box_size * box_size * 2;

/* Whether this card runs code that was built for sm_90a. */
moe_status find_sm90_kernels(moe_backend *backend, bool *found);

/* Describes reals[planes, lines, columns] to the copy engine. A box is `box_planes` planes' equal shares of
 * 64 lines. What lies outside the tensor reads as zero. */
struct tensor_shape {
    int planes, lines, columns;
    int box_planes = 1;
};
moe_status describe_tensor(const void *memory, tensor_shape shape, CUtensorMap *map);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct barrier {
    uint64_t word;

    __device__ __forceinline__ void initialise(int arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                     : "memory");
    }

    __device__ __forceinline__ void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /* Arrives, and holds the barrier until the copy engine has delivered `bytes`. */
    __device__ __forceinline__ void arrive_expecting(int bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(bytes)
                     : "memory");
    }

    /* Arrives once this thread's start_copy()s so far are done. */
    __device__ __forceinline__ void arrive_after_copies()
    {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    /* Waits for the end of the barrier's round number `round`, counted from 0. Round -1 is over at once. */
    __device__ __forceinline__ void wait(unsigned round)
    {
        asm volatile("{\n.reg .pred over;\nagain:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
                     "@!over bra again;\n}" ::"r"(shared_address(this)),
                     "r"(round % 2)
                     : "memory");
    }
};

/* Orders ordinary accesses to shared memory before those of the copy engine and of wgmma. */
__device__ __forceinline__ void fence_async_units()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void start_box(uint32_t to, const CUtensorMap &map, int plane, int line,
                                          int column, barrier &done)
{
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
                 "l"(&map), "r"(column), "r"(line), "r"(plane), "r"(shared_address(&done))
                 : "memory");
}

template <int REGISTERS> __device__ __forceinline__ void lower_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> __device__ __forceinline__ void raise_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* Names 16 of the depth of a run of boxes to wgmma. */
template <bool DEEP_LINES> __device__ __forceinline__ uint64_t describe_operand(uint32_t boxes, int slice)
{
    constexpr uint64_t swizzle_128_bytes = 1ULL << 62;
    constexpr uint64_t eight_lines = uint64_t{8 * box_size * 2 / 16} << 32;
    constexpr uint32_t next_box = (box_bytes / 16) << 16;
    const uint32_t offset = slice * (DEEP_LINES ? 16 * box_size * 2 : 16 * 2);
    return swizzle_128_bytes | eight_lines | (next_box + boxes / 16 + offset / 16);
}

__device__ __forceinline__ void begin_products()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> __device__ __forceinline__ void wait_for_products()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving a use of the sums across a wait for them. */
template <int TILES> __device__ __forceinline__ void pin(float (&sums)[TILES][4])
{
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++)
        asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

#define MOE_SUMS_8(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define MOE_SUMS_32(n) MOE_SUMS_8(n), MOE_SUMS_8((n) + 1), MOE_SUMS_8((n) + 2), MOE_SUMS_8((n) + 3)
#define MOE_SUMS_64(n) MOE_SUMS_32(n), MOE_SUMS_32((n) + 4)
#define MOE_TEN(t) \
    "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define MOE_FIRST_90 \
    MOE_TEN() MOE_TEN(1) MOE_TEN(2) MOE_TEN(3) MOE_TEN(4) MOE_TEN(5) MOE_TEN(6) MOE_TEN(7) MOE_TEN(8)

/* Starts sums[64, 8 * TILES] (+)= a[64, 16] b[16, 8 * TILES], over a warpgroup: 16 rows to a warp. */
template <bool DEEP_A, bool DEEP_B, int TILES>
__device__ __forceinline__ void start_product(float (&sums)[TILES][4], uint64_t a, uint64_t b, bool adds)
{
    static_assert(TILES == 32 || TILES == 24, "no instruction is written out for this width");
    if constexpr (TILES == 32)
        asm volatile(
            "{\n.reg .pred adds;\nsetp.ne.b32 adds, %130, 0;\n"
            "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" MOE_FIRST_90 MOE_TEN(9) MOE_TEN(10)
                MOE_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, adds, 1, 1, %131, %132;\n}"
            : MOE_SUMS_64(0), MOE_SUMS_64(8), MOE_SUMS_64(16), MOE_SUMS_64(24)
            : "l"(a), "l"(b), "r"(int{adds}), "n"(int{DEEP_A}), "n"(int{DEEP_B}));
    else
        asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, %98, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16 {" MOE_FIRST_90
                     "%90,%91,%92,%93,%94,%95}, %96, %97, adds, 1, 1, %99, %100;\n}"
                     : MOE_SUMS_64(0), MOE_SUMS_64(8), MOE_SUMS_64(16)
                     : "l"(a), "l"(b), "r"(int{adds}), "n"(int{DEEP_A}), "n"(int{DEEP_B}));
}

#endif

} // namespace moe
