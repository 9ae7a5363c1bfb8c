/* The one table through which omniq does arithmetic. Nothing above it knows which back end runs, and nothing above
 * it dereferences a device address.
 *
 * Ops and copies take effect in the order of the calls, but may return before they do. They report no errors: the
 * first failure is kept, and the next `download` or `sync` returns it. */
#ifndef OQ_KERNELS_BACKEND_H
#define OQ_KERNELS_BACKEND_H

#include "kernels/ops.h"
#include "lib/status.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct oq_device oq_device;

typedef enum {
    OQ_DEVICE_MEMORY,
    OQ_PINNED_MEMORY, /* host memory that `copy` and `prefetch` can reach; ops cannot */
} oq_memory_kind;

/* Upper bounds on the shapes that ops will be given, which decide how much workspace they need. */
typedef struct {
    size_t windows, length;
    oq_heads shape;
    size_t fewest_kv_heads; /* if blocks differ in them; otherwise 0 */
    oq_delta_heads delta;
    size_t rows, columns;  /* of any weight matrix; they also bound the width of any activation */
    size_t experts, top_k; /* 0 without any. An activation then has up to `top_k` rows for each token. */
} oq_extents;

typedef enum { OQ_SUM, OQ_LARGEST } oq_combination;

/* What the ranks of a job find each other's cards by. */
typedef struct {
    char bytes[128];
} oq_link_id;

typedef struct {
    void (*close)(oq_device *);

    /* The result is aligned to 256 bytes and not cleared. `release` accepts NULL. */
    oq_status (*allocate)(oq_device *, oq_memory_kind, size_t bytes, void **address, oq_error *);
    void (*release)(oq_device *, oq_memory_kind, void *address);
    size_t (*available_bytes)(oq_device *);
    size_t (*workspace_bytes)(const oq_device *, const oq_extents *);

    /* These two take ordinary host memory, and are done with it when they return. Only the second waits. */
    void (*upload)(oq_device *, void *to, const void *host, size_t bytes);
    oq_status (*download)(oq_device *, void *host, const void *from, size_t bytes, oq_error *);
    /* Between any two kinds. */
    void (*copy)(oq_device *, void *to, const void *from, size_t bytes);
    void (*clear)(oq_device *, void *address, size_t bytes);
    /* Copies from pinned memory, after the calls made so far but alongside later ones, until `sync`. */
    void (*prefetch)(oq_device *, void *to, const void *pinned, size_t bytes);
    oq_status (*sync)(oq_device *, oq_error *);

    /* On GPUs alone. The first finds out whether this rank could link, and on one rank makes the id that all give
     * to the second; on the others `id` is NULL. */
    oq_status (*make_link_id)(oq_device *, oq_link_id *, oq_error *);
    oq_status (*link)(oq_device *, const oq_link_id *, int rank, int ranks, oq_error *);
    /* Once linked. Every rank must make the same calls, and all end with the same bits. */
    void (*all_reduce)(oq_device *, oq_combination, float *values, size_t count);
    void (*broadcast)(oq_device *, int from, void *data, size_t bytes);

    void (*fake_quant_forward)(oq_device *, const oq_fake_quant_op *);
    void (*fake_quant_backward)(oq_device *, const oq_fake_quant_op *);
    void (*fold_vector_forward)(oq_device *, const oq_fold_vector_op *);
    void (*fold_vector_backward)(oq_device *, const oq_fold_vector_op *);
    void (*linear_forward)(oq_device *, const oq_linear_op *);
    void (*linear_backward)(oq_device *, const oq_linear_op *);
    void (*norm_forward)(oq_device *, const oq_norm_op *);
    void (*norm_backward)(oq_device *, const oq_norm_op *);
    void (*attention_forward)(oq_device *, const oq_attention_op *);
    void (*attention_backward)(oq_device *, const oq_attention_op *);
    void (*decode)(oq_device *, const oq_decode_op *);
    void (*convolution_forward)(oq_device *, const oq_convolution_op *);
    void (*convolution_backward)(oq_device *, const oq_convolution_op *);
    void (*delta_rule_forward)(oq_device *, const oq_delta_rule_op *);
    void (*delta_rule_backward)(oq_device *, const oq_delta_rule_op *);
    void (*gate_forward)(oq_device *, const oq_gate_op *);
    void (*gate_backward)(oq_device *, const oq_gate_op *);
    void (*copy_runs)(oq_device *, const oq_copy_runs_op *);
    void (*activation_forward)(oq_device *, const oq_activation_op *);
    void (*activation_backward)(oq_device *, const oq_activation_op *);
    void (*residual_forward)(oq_device *, const oq_residual_op *);
    void (*residual_backward)(oq_device *, const oq_residual_op *);
    void (*head_norm_forward)(oq_device *, const oq_head_norm_op *);
    void (*head_norm_backward)(oq_device *, const oq_head_norm_op *);
    void (*quantize_tokens_forward)(oq_device *, const oq_quantize_tokens_op *);
    void (*quantize_tokens_backward)(oq_device *, const oq_quantize_tokens_op *);
    void (*route_forward)(oq_device *, const oq_route_op *);
    void (*route_backward)(oq_device *, const oq_route_op *);
    void (*dispatch_forward)(oq_device *, const oq_dispatch_op *);
    void (*dispatch_backward)(oq_device *, const oq_dispatch_op *);
    void (*combine_forward)(oq_device *, const oq_combine_op *);
    void (*combine_backward)(oq_device *, const oq_combine_op *);
    void (*convert)(oq_device *, const oq_convert_op *);
    void (*rope)(oq_device *, const oq_rope_op *);
    void (*loss)(oq_device *, const oq_loss_op *);
    void (*adam)(oq_device *, const oq_adam_op *);
    void (*sign_step)(oq_device *, const oq_sign_step_op *);
    void (*map)(oq_device *, const oq_map_op *);
    void (*blend)(oq_device *, const oq_blend_op *);
    void (*gather)(oq_device *, const oq_gather_op *);
    void (*column_statistics)(oq_device *, const oq_column_statistics_op *);
    void (*score)(oq_device *, const oq_score_op *);
    void (*sample)(oq_device *, const oq_sample_op *);
    void (*random)(oq_device *, const oq_random_op *);
    void (*product)(oq_device *, const oq_product_op *);
    void (*reorder)(oq_device *, const oq_reorder_op *);
    void (*weigh)(oq_device *, const oq_weigh_op *);
    void (*factor_tile)(oq_device *, const oq_factor_tile_op *);
    void (*round_panel)(oq_device *, const oq_round_panel_op *);
} oq_backend;

/* What a CPU rounds float operands to as they enter a linear or a product: in OQ_FAST ones, or in all. */
typedef enum { OQ_NO_SHORTCUT, OQ_INT16_IN_SEARCHES, OQ_BF16_IN_SEARCHES, OQ_BF16_ALWAYS } oq_shortcut;

/* Since the device was opened. Waits and bytes stay 0 on the CPU. */
typedef struct {
    uint64_t waits, bytes_to_device, bytes_from_device;
    uint64_t product_flops;  /* two for each multiplication that a matrix product needs */
    uint64_t shortcut_flops; /* those of them that took the CPU's shortcut */
} oq_device_counts;

/* A back end puts this first in a struct of its own. */
struct oq_device {
    const oq_backend *ops;
    char name[16];              /* "cpu", "cuda:0" */
    char description[128];      /* for people: the instruction set or the card */
    char note[512];             /* why `auto` did not choose a GPU, or empty */
    oq_float_type compute_type; /* of every oq_operand */
    oq_shortcut shortcut;
    bool is_host; /* device memory is the host's memory, so staging copies gain nothing */
    oq_device_counts counts;

    /* Device memory that any op may scribble on; see oq_device_reserve. */
    void *workspace;
    size_t workspace_size;
};

#ifdef __cplusplus
}
#endif

#endif
