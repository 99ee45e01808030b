/* The kernels are written once, and compiled for each path over its primitives. In order of use. */
#include "arithmetic.h"
#include "runs.h"
#include "blocks.h"
#include "gemm.h"
#include "gemm_quantized.h"
#include "gemm_float.h"
#include "gemm_q8_batch.h"
#include "matmul.h"
#include "ffn.h"
#include "streams.h"
#include "cache_rows.h"
#include "attention.h"
#include "selection.h"
#include "vision.h"

#define X(name, views) \
    static const char *call_##name(const Machine *machine, const void *op) { return run_##name(machine, op); }
OPS(X)
#undef X

Kernel *const KERNELS[] = {
#define X(name, views) call_##name,
    OPS(X)
#undef X
};
