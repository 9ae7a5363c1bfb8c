/* cuBLAS's mixed-type products, as its manual describes them: column-major, and summed in float. */
#include <cublas_v2.h>

#include <algorithm>
#include <vector>

#include "kernels/float_types.h"
#include "tests/cuda/emulator/emulator.h"
#include "tests/cuda/emulator/timeline.h"

struct emulated_blas {
    cudaStream_t stream = nullptr;
    bool has_workspace = false, sums_in_float = false;
};

using namespace emulator;

namespace {

/* A batch of matrices as the product sees them, after any transposition. */
struct operand {
    const void *data;
    oq_float_type type;
    size_t rows, columns, row_step, column_step, batch_step;

    size_t index(size_t matrix, size_t row, size_t column) const {
        return matrix * batch_step + row * row_step + column * column_step;
    }

    operand transposed() const {
        return {data, type, columns, rows, column_step, row_step, batch_step};
    }
};

operand checked(const char *name, const void *data, cudaDataType data_type, cublasOperation_t operation, int rows,
                int columns, int leading, long long batch_step, int batch) {
    bool transposed = operation == CUBLAS_OP_T;
    if (rows <= 0 || columns <= 0 || batch <= 0 || batch_step < 0 || leading < (transposed ? columns : rows))
        misuse("%s is %d x %d with a leading dimension of %d", name, rows, columns, leading);
    oq_float_type type = data_type == CUDA_R_32F ? OQ_F32 : data_type == CUDA_R_16F ? OQ_F16 : OQ_BF16;
    if (reinterpret_cast<uintptr_t>(data) % oq_float_size(type) != 0)
        misuse("%s is not aligned to its elements", name);
    auto step = static_cast<size_t>(leading);
    operand o = {data,
                 type,
                 static_cast<size_t>(rows),
                 static_cast<size_t>(columns),
                 transposed ? step : 1,
                 transposed ? 1 : step,
                 static_cast<size_t>(batch_step)};
    size_t last = o.index(static_cast<size_t>(batch) - 1, o.rows - 1, o.columns - 1);
    require_device_range(name, data, (last + 1) * oq_float_size(type));
    return o;
}

void check_types(const emulated_blas &blas, cudaDataType a, cudaDataType b, cudaDataType c,
                 cublasComputeType_t precision) {
    if (a != b || (c != a && c != CUDA_R_32F))
        misuse("cublasGemmEx has no product of types %d and %d into %d", a, b, c);
    if (a == CUDA_R_16BF && card.capability < 80)
        misuse("a bf16 product below sm_80");
    if ((a == CUDA_R_32F) != (precision == CUBLAS_COMPUTE_32F_PEDANTIC))
        misuse("a float product that is not pedantic, or a 16-bit one that is kept off the tensor cores");
    if (!blas.has_workspace || !blas.sums_in_float)
        misuse("cuBLAS was left free to allocate, or to sum in 16 bits");
}

/* The sums of a tile of the result stay in registers. */
constexpr size_t TILE_ROWS = 16, TILE_COLUMNS = 4;
using tile = float[TILE_COLUMNS][TILE_ROWS];

/* Widens a matrix into strips of `height` rows, each stored column by column. The last one is padded with zeros. */
template <size_t height> std::vector<float> strips(operand o, size_t matrix) {
    std::vector<float> values((o.rows + height - 1) / height * height * o.columns);
    for (size_t row = 0; row < o.rows; row++) {
        float *to = &values[row / height * height * o.columns + row % height];
        for (size_t column = 0; column < o.columns; column++)
            to[column * height] = oq_load_float(o.data, o.type, o.index(matrix, row, column));
    }
    return values;
}

#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void multiply_strips(const float *left, const float *right, size_t depth, tile &result) {
    using half_column = float __attribute__((vector_size(TILE_ROWS / 2 * sizeof(float))));
    half_column sums[TILE_COLUMNS][2] = {};
    for (size_t inner = 0; inner < depth; inner++, left += TILE_ROWS, right += TILE_COLUMNS) {
        half_column upper, lower;
        memcpy(&upper, left, sizeof upper);
        memcpy(&lower, left + TILE_ROWS / 2, sizeof lower);
#pragma GCC unroll 4
        for (size_t column = 0; column < TILE_COLUMNS; column++) {
            sums[column][0] += upper * right[column];
            sums[column][1] += lower * right[column];
        }
    }
    memcpy(result, sums, sizeof sums);
}

void multiply(const operand &a, const operand &b, operand c, size_t matrix, float alpha, float beta) {
    std::vector<float> left = strips<TILE_ROWS>(a, matrix), right = strips<TILE_COLUMNS>(b.transposed(), matrix);
    for (size_t column = 0; column < c.columns; column += TILE_COLUMNS)
        for (size_t row = 0; row < c.rows; row += TILE_ROWS) {
            tile sums;
            multiply_strips(&left[row * a.columns], &right[column * a.columns], a.columns, sums);
            for (size_t j = 0; j < std::min(TILE_COLUMNS, c.columns - column); j++)
                for (size_t i = 0; i < std::min(TILE_ROWS, c.rows - row); i++) {
                    size_t at = c.index(matrix, row + i, column + j);
                    float kept = beta == 0 ? 0 : beta * oq_load_float(c.data, c.type, at);
                    oq_store_float(const_cast<void *>(c.data), c.type, at, alpha * sums[j][i] + kept);
                }
        }
}

/* It is bound by its operations or by its bytes. */
double seconds_for(const operand &a, const operand &b, const operand &c, bool adds) {
    size_t bytes = (a.rows * a.columns + b.rows * b.columns) * oq_float_size(a.type) +
                   c.rows * c.columns * oq_float_size(c.type) * (adds ? 2 : 1);
    double rate = a.type == OQ_F32 ? timeline::FLOAT_RATE : timeline::HALF_RATE;
    return std::max(2 * static_cast<double>(c.rows * c.columns * a.columns) / rate,
                    static_cast<double>(bytes) / timeline::MEMORY_RATE);
}

} // namespace

const char *cublasGetStatusString(cublasStatus_t) {
    return "success";
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    *handle = new emulated_blas;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    handle->has_workspace = false;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
    require_device_range("cuBLAS's workspace", workspace, bytes);
    hand_to_library(workspace);
    handle->has_workspace = true;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    handle->sums_in_float = mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t a_operation,
                                          cublasOperation_t b_operation, int m, int n, int k, const void *alpha,
                                          const void *a, cudaDataType a_type, int lda, long long a_stride,
                                          const void *b, cudaDataType b_type, int ldb, long long b_stride,
                                          const void *beta, void *c, cudaDataType c_type, int ldc, long long c_stride,
                                          int batch, cublasComputeType_t precision, cublasGemmAlgo_t) {
    check_types(*handle, a_type, b_type, c_type, precision);
    operand left = checked("a product's A", a, a_type, a_operation, m, k, lda, a_stride, batch);
    operand right = checked("a product's B", b, b_type, b_operation, k, n, ldb, b_stride, batch);
    operand result = checked("a product's C", c, c_type, CUBLAS_OP_N, m, n, ldc, c_stride, batch);
    bool side_by_side = c_stride >= m && (batch - 1) * c_stride + m <= ldc;
    if (batch > 1 && !side_by_side && c_stride < static_cast<long long>(n - 1) * ldc + m)
        misuse("the results of a batch of products overlap");
    float scale = *static_cast<const float *>(alpha), keep = *static_cast<const float *>(beta);
    double seconds = std::max(batch * seconds_for(left, right, result, keep != 0), timeline::SHORTEST_KERNEL);
    enqueue(handle->stream, {seconds, true}, [=] {
        for (int matrix = 0; matrix < batch; matrix++)
            multiply(left, right, result, static_cast<size_t>(matrix), scale, keep);
    });
    return CUBLAS_STATUS_SUCCESS;
}
