/* Dense products, by cuBLAS. It is column-major, so it is asked for c^T = b^T a^T. */
#include "kernels/cuda/common.cuh"

namespace moe
{

moe_status matmul(moe_backend *backend, const moe_matmul_args *args)
{
    const cuda_state &state = state_of(backend);
    const auto stride = [](int given, int dense) { return given ? given : dense; };
    const int a_stride = stride(args->a_stride, args->a_transposed ? args->rows : args->depth);
    const int b_stride = stride(args->b_stride, args->b_transposed ? args->depth : args->columns);
    const int c_stride = stride(args->c_stride, args->columns);
    if (args->rows == 0 || args->columns == 0 || (args->depth == 0 && args->accumulate))
        return MOE_OK;
    if (args->depth == 0) {
        const size_t bytes = args->c_is_float ? sizeof(float) : sizeof(bf16);
        return check(
            cudaMemset2DAsync(args->c, c_stride * bytes, 0, args->columns * bytes, args->rows, state.stream),
            "matmul");
    }
    const float alpha = 1;
    const float beta = args->accumulate ? 1 : 0;
    return check(cublasGemmEx(state.cublas, args->b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                              args->a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N, args->columns, args->rows,
                              args->depth, &alpha, args->b, CUDA_R_16BF, b_stride, args->a, CUDA_R_16BF,
                              a_stride, &beta, args->c, args->c_is_float ? CUDA_R_32F : CUDA_R_16BF, c_stride,
                              CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
                 "matmul");
}

} // namespace moe
