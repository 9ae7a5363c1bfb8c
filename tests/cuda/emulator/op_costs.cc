/* The emulated module's entry. For a timeline, it puts a cost before each op: the bytes that its kernels move, or their
 * operations. It also makes up the few results that steer a run, so that every stage wins, as usual. */
#include <algorithm>

#include "kernels/batch.h"
#include "kernels/cuda/module.h"
#include "tests/cuda/emulator/timeline.h"

extern "C" const oq_cuda_module oq_real_module_entry;

namespace emulator::timeline {
namespace {

oq_backend real, wrapped;
size_t operand; /* bytes */

double moving(size_t bytes) {
    return static_cast<double>(bytes) / MEMORY_RATE;
}

/* A backward pass moves about twice as much, unless it has a cost of its own here. */
double cost(const oq_fake_quant_op &op, bool backward) {
    size_t read = op.given.codes ? 1 + (op.given.offset ? 4 : 0) : oq_float_size(op.original_type);
    size_t rest = backward ? 4 + (op.given.d_offset ? 4 : 0) : operand + (op.codes ? 1 : 0) + (op.remainder ? 4 : 0);
    return moving(op.rows * op.columns * (read + rest));
}

double cost(const oq_linear_op &op, bool backward) {
    return op.experts.count ? moving(op.tokens * (op.inputs + op.outputs) * operand * (backward ? 6 : 3)) : 0;
}

double cost(const oq_attention_op &op, bool backward) {
    size_t tokens = op.windows * op.length, copies = op.windows > 1 ? 2 * oq_qkv_width(op.shape) * operand : 0;
    return moving(tokens * (op.shape.heads * op.length / 2 * (4 + operand) + copies) * (backward ? 2 : 1));
}

double cost(const oq_norm_op &op, bool backward) {
    return moving(op.tokens * op.width * (4 + operand) * (backward ? 2 : 1));
}

double cost(const oq_activation_op &op, bool backward) {
    return moving(op.tokens * op.width * operand * (backward ? 5 : 3));
}

double cost(const oq_gate_op &op, bool backward) {
    return moving(op.tokens * op.width * operand * (backward ? 5 : 3));
}

double cost(const oq_copy_runs_op &op, bool) {
    return moving(op.rows * op.count * op.size * operand * (op.add ? 3 : 2));
}

double cost(const oq_convolution_op &op, bool) {
    return moving(op.windows * op.length * op.width * operand * 2);
}

/* A sweep takes three multiply-adds for each token and entry of the state. */
double cost(const oq_delta_rule_op &op, bool backward) {
    size_t entries = op.shape.value_heads * op.shape.key_size * op.shape.value_size;
    return static_cast<double>(op.windows * op.length * entries * 6 * (backward ? 4 : 1)) / FLOAT_RATE;
}

double cost(const oq_residual_op &op, bool) {
    return moving(op.count * (8 + operand));
}

double cost(const oq_head_norm_op &op, bool backward) {
    return moving(op.tokens * oq_qkv_width(op.shape) * operand * (backward ? 3 : 2));
}

double cost(const oq_rope_op &op, bool) {
    return moving(op.windows * op.length * oq_qkv_width(op.shape) * operand * 2);
}

double cost(const oq_quantize_tokens_op &op, bool backward) {
    return moving(op.rows * op.width * operand * (backward ? 3 : 2));
}

double cost(const oq_dispatch_op &op, bool) {
    return moving(op.routing.tokens * (op.routing.top_k + 1) * op.width * operand);
}

double cost(const oq_combine_op &op, bool backward) {
    return moving(op.routing.tokens * (op.routing.top_k + 1) * op.width * operand * (backward ? 2 : 1));
}

double cost(const oq_adam_op &op, bool) {
    return moving((op.segments[0].count + op.segments[1].count) * 32);
}

double cost(const oq_map_op &op, bool) {
    return moving(op.count * 8);
}

double cost(const oq_blend_op &op, bool) {
    return moving(op.count * 12);
}

double cost(const oq_column_statistics_op &op, bool) {
    return moving(op.rows * op.columns * operand * 3);
}

double cost(const oq_reorder_op &op, bool) {
    return moving(oq_batch_size(op.batch) * op.rows * op.columns * 8);
}

double cost(const oq_weigh_op &op, bool) {
    return moving(op.tokens * (op.width * (op.minus ? 3 : 2) * operand + op.size_width * 4));
}

/* One block works through the columns in turn, and those of a batch side by side. */
double cost(const oq_factor_tile_op &op, bool) {
    return static_cast<double>(op.width) * 1e-6;
}

double cost(const oq_round_panel_op &op, bool) {
    size_t trials = oq_batch_size(op.batch) * op.rows * (op.search ? OQ_CANDIDATES : 1);
    return static_cast<double>(trials * op.columns * op.columns) / (FLOAT_RATE / 2); /* none is fused */
}

/* A little lower each time. */
float next_loss() {
    static float loss = 1e-5F;
    return loss *= 0.9999F;
}

double cost(const oq_loss_op &op, bool) {
    if (!op.d_y)
        std::fill_n(op.token_loss, op.tokens, next_loss());
    return moving(op.tokens * op.width * (op.d_y ? 12 : 8));
}

double cost(const oq_score_op &op, bool) {
    std::fill_n(op.scores, op.tokens, oq_token_score{1, 1, next_loss(), 1});
    return moving(op.tokens * op.vocabulary * 16);
}

/* Every eighth expert is four times as popular as the rest. */
double cost(const oq_route_op &op, bool) {
    const oq_routing &r = op.routing;
    auto shares_before = [](size_t expert) { return expert + 3 * ((expert + 7) / 8); };
    for (size_t expert = 0; expert <= r.experts; expert++)
        r.starts[expert] = static_cast<uint32_t>(r.tokens * r.top_k * shares_before(expert) / shares_before(r.experts));
    return 0;
}

template <auto Member, bool Backward = false> void wrap() {
    wrapped.*Member = [](oq_device *device, const auto *op) {
        op_seconds = cost(*op, Backward);
        (real.*Member)(device, op);
        op_seconds = 0;
    };
}

template <auto Forward, auto Backward> void wrap_both() {
    wrap<Forward>();
    wrap<Backward, true>();
}

/* The ops that are left out work on vectors. */
void wrap_ops() {
    using B = oq_backend;
    wrap_both<&B::fake_quant_forward, &B::fake_quant_backward>();
    wrap_both<&B::linear_forward, &B::linear_backward>();
    wrap_both<&B::attention_forward, &B::attention_backward>();
    wrap_both<&B::norm_forward, &B::norm_backward>();
    wrap_both<&B::activation_forward, &B::activation_backward>();
    wrap_both<&B::residual_forward, &B::residual_backward>();
    wrap_both<&B::head_norm_forward, &B::head_norm_backward>();
    wrap_both<&B::quantize_tokens_forward, &B::quantize_tokens_backward>();
    wrap_both<&B::dispatch_forward, &B::dispatch_backward>();
    wrap_both<&B::combine_forward, &B::combine_backward>();
    wrap_both<&B::gate_forward, &B::gate_backward>();
    wrap_both<&B::convolution_forward, &B::convolution_backward>();
    wrap_both<&B::delta_rule_forward, &B::delta_rule_backward>();
    wrap<&B::copy_runs>();
    wrap<&B::route_forward>();
    wrap<&B::rope>();
    wrap<&B::loss>();
    wrap<&B::adam>();
    wrap<&B::map>();
    wrap<&B::blend>();
    wrap<&B::column_statistics>();
    wrap<&B::score>();
    wrap<&B::reorder>();
    wrap<&B::weigh>();
    wrap<&B::factor_tile>();
    wrap<&B::round_panel>();
    wrapped.close = [](oq_device *device) {
        real.close(device);
        end();
    };
}

oq_status open(int index, const oq_float_type *compute_type, oq_device **device, oq_error *err) {
    begin();
    OQ_TRY(oq_real_module_entry.open(index, compute_type, device, err));
    if (!is_on)
        return OQ_OK;
    operand = oq_float_size((*device)->compute_type);
    wrapped = real = *(*device)->ops;
    wrap_ops();
    (*device)->ops = &wrapped;
    strcpy((*device)->description, "a timeline, which computes nothing");
    return OQ_OK;
}

} // namespace
} // namespace emulator::timeline

const oq_cuda_module oq_cuda_module_entry = {OQ_CUDA_ABI_VERSION, sizeof(oq_backend), sizeof(oq_device),
                                             emulator::timeline::open};
