/* step-bench: times a training step (LWC and LET, 4 bits, groups of 64 or 128) of a model's first block with random
 * weights, beside its GEMM floor: (6 P T + 7 T^2 d) operations at the best rate that any of its matrix products
 * reaches. The second term is attention's; the delta rule adds nothing to the floor. */
#include <stdlib.h>

#include "kernels/philox.h"
#include "lib/calibrate/train/trainer.h"
#include "lib/io/json.h"
#include "lib/models/model.h"
#include "lib/run/setup.h"
#include "tools/command.h"

static const struct {
    const char *name, *model_type;
    int width, mlp_width, heads, kv_heads, head_size, value_heads;
} shapes[] = {
    {"tiny", "llama", 64, 128, 4, 2, 16, 0},
    {"135m", "llama", 576, 1536, 9, 3, 64, 0},
    {"1b", "llama", 2048, 8192, 32, 8, 64, 0},
    {"7b", "llama", 4096, 11008, 32, 32, 128, 0},
    {"70b", "llama", 8192, 28672, 64, 8, 128, 0},
    {"qwen3.5-0.8b", "qwen3_5_text", 1024, 3584, 8, 2, 256, 16},
    {"qwen3.5-9b", "qwen3_5_text", 4096, 12288, 16, 4, 256, 32},
};

typedef struct {
    const char *shape;
    oq_device_options device_options;
    int64_t tokens, steps;

    oq_device *device;
    oq_architecture model;
    oq_block block;
    oq_trainer trainer;
    void *memory;
} benchmark;

/* Fills device memory with values between mean - spread and mean + spread, repeating one run of them. */
static void fill(oq_device *device, const void *to, size_t count, oq_float_type type, float mean, float spread) {
    static float run[65521];
    size_t size = oq_float_size(type);
    for (size_t i = 0; i < OQ_COUNT(run); i++)
        oq_store_float(run, type, i, mean + spread * ((float)oq_philox_word(count, i) * 0x1p-31F - 1));
    for (size_t done = 0; done < count; done += OQ_COUNT(run))
        device->ops->upload(device, (char *)to + done * size, run,
                            (count - done < OQ_COUNT(run) ? count - done : OQ_COUNT(run)) * size);
}

static oq_grid choose_grid(const void *context, const oq_layer *layer) {
    (void)layer;
    return (oq_grid){
        .bits = 4, .group_size = ((const benchmark *)context)->model.width % 128 ? 64 : 128, .scale_type = OQ_BF16};
}

static size_t lay_out(benchmark *b, const oq_graph *graph) {
    oq_arena arena = {b->memory, 0};
    oq_block_lay_out(&b->block, b->device, graph,
                     (oq_block_shape){.windows = 1, .length = (size_t)b->tokens, .trains = true, .backward_windows = 1},
                     &arena);
    float *target = oq_take(&arena, (size_t)b->tokens * b->model.width, sizeof(float));
    oq_trainer_lay_out(&b->trainer, &b->block, target, 1, b->block.n_parameters, &arena);
    oq_trainer_lay_out_moments(&b->trainer, &arena);
    b->block.position_table = oq_take(&arena, (size_t)b->tokens * b->model.heads.head_size, sizeof(float));
    for (size_t i = 0; i < graph->count; i++) {
        const oq_node *node = &graph->nodes[i];
        b->block.originals[i].matrix_type = OQ_BF16;
        if (node->kind == OQ_NODE_LINEAR)
            b->block.originals[i].matrix =
                oq_take(&arena, node->width * node->layers[0].columns, oq_float_size(OQ_BF16));
        if (oq_has_gain(node))
            b->block.originals[i].gain = oq_take(&arena, oq_node_rows(node), sizeof(float));
    }
    return arena.used;
}

static void fill_block(benchmark *b) {
    oq_block *block = &b->block;
    size_t tokens = (size_t)b->tokens;
    for (size_t i = 0; i < block->graph.count; i++) {
        const oq_node *node = &block->graph.nodes[i];
        if (node->kind == OQ_NODE_LINEAR)
            fill(b->device, block->originals[i].matrix, node->width * node->layers[0].columns, OQ_BF16, 0, 0.03F);
        if (oq_has_gain(node))
            fill(b->device, block->originals[i].gain, oq_node_rows(node), OQ_F32, 1, 0.2F);
    }
    fill(b->device, block->position_table, tokens * b->model.heads.head_size, OQ_F32, 0, 1);
    fill(b->device, block->parameters, block->n_logits, OQ_F32, 3, 0);
    fill(b->device, block->parameters + block->n_logits, block->let.n_parameters, OQ_F32, 0, 0.1F);
    fill(b->device, oq_block_input(block), tokens * b->model.width, OQ_F32, 0, 1);
    fill(b->device, b->trainer.target, tokens * b->model.width, OQ_F32, 0.1F, 1);
    oq_trainer_reset(&b->trainer, 1, 1);
}

static oq_status build_graph(benchmark *b, oq_graph *graph, oq_error *err) {
    size_t i = 0;
    while (i < OQ_COUNT(shapes) && (!b->shape || strcmp(b->shape, shapes[i].name) != 0))
        i++;
    if (i == OQ_COUNT(shapes))
        return OQ_FAIL(err, OQ_ERR_INPUT, "--shape must be tiny, 135m, 1b, 7b, 70b, qwen3.5-0.8b or qwen3.5-9b");
    json_t *config = json_pack("{s:s, s:i, s:i, s:i, s:i, s:i, s:i}", "model_type", shapes[i].model_type, "hidden_size",
                               shapes[i].width, "intermediate_size", shapes[i].mlp_width, "num_attention_heads",
                               shapes[i].heads, "num_key_value_heads", shapes[i].kv_heads, "head_dim",
                               shapes[i].head_size, "linear_num_value_heads", shapes[i].value_heads);
    oq_model model = {0};
    oq_status status = oq_model_take_config(&model, config, NULL, b->shape, err);
    if (status == OQ_OK)
        status = oq_model_block(&model, 0, graph, err);
    b->model = model.architecture;
    oq_model_free(&model);
    return status;
}

static oq_status set_up(benchmark *b, oq_error *err) {
    oq_graph graph;
    oq_extents extents = {0};
    OQ_TRY(build_graph(b, &graph, err));
    oq_graph_set_grids(&graph, (oq_grid_rule){choose_grid, b});
    OQ_TRY(b->device->ops->allocate(b->device, OQ_DEVICE_MEMORY, lay_out(b, &graph), &b->memory, err));
    lay_out(b, &graph);
    oq_block_extend(&b->block, &extents);
    OQ_TRY(oq_device_reserve(b->device, &extents, err));
    fill_block(b);
    return oq_block_prepare(&b->block, err);
}

/* Keeps the fastest of the steps, after one to warm up. */
static oq_status time_step(benchmark *b, double *seconds, oq_error *err) {
    *seconds = INFINITY;
    for (int64_t step = 0; step <= b->steps; step++) {
        double start = oq_now();
        oq_block_build_weights(&b->block, OQ_FAKE_QUANT, OQ_LWC_AND_LET);
        oq_trainer_forward(&b->trainer, 1, 1, OQ_EXACT);
        oq_block_backward(&b->block, 1, OQ_EXACT, false);
        oq_trainer_update(&b->trainer, 1e-2F, 1e-3F);
        OQ_TRY(b->device->ops->sync(b->device, err));
        *seconds = step ? fmin(*seconds, oq_now() - start) : *seconds;
    }
    oq_optimizer_state state;
    OQ_TRY(b->device->ops->download(b->device, &state, b->trainer.state, sizeof state, err));
    return state.steps ? OQ_OK : OQ_FAIL(err, OQ_ERR_NUMERIC, "no step had a finite gradient");
}

static oq_status time_products(benchmark *b, double *best_rate, oq_error *err) {
    const oq_block *block = &b->block;
    *best_rate = 0;
    oq_block_forward(&b->block, 1, OQ_EXACT);
    for (size_t i = 0; i < block->graph.count; i++) {
        const oq_node *node = &block->graph.nodes[i];
        oq_linear_op op = {.tokens = (size_t)b->tokens,
                           .inputs = node->layers[0].columns,
                           .outputs = node->width,
                           .x = block->nodes[node->inputs[0]].value,
                           .weight = block->nodes[i].temp_weight,
                           .y = block->nodes[i].value};
        for (int64_t repeat = 0; op.weight && repeat <= b->steps; repeat++) {
            double start = oq_now();
            b->device->ops->linear_forward(b->device, &op);
            OQ_TRY(b->device->ops->sync(b->device, err));
            *best_rate = fmax(*best_rate, 2 * (double)(op.tokens * op.inputs * op.outputs) / (oq_now() - start));
        }
    }
    return OQ_OK;
}

static oq_status measure(benchmark *b, char **json, oq_error *err) {
    double seconds, rate, tokens = (double)b->tokens;
    OQ_TRY(set_up(b, err));
    OQ_TRY(time_step(b, &seconds, err));
    OQ_TRY(time_products(b, &rate, err));
    const oq_architecture *model = &b->model;
    const oq_graph *graph = &b->block.graph;
    size_t queries = oq_graph_find(graph, OQ_NODE_ATTENTION) ? model->heads.heads * model->heads.head_size : 0;
    double weights = 0;
    for (const oq_node *node = graph->nodes; node < graph->nodes + graph->count; node++)
        weights += node->kind == OQ_NODE_LINEAR ? (double)oq_node_weights(node) : 0;
    double floor_seconds = (6 * weights * tokens + 7 * tokens * tokens * (double)queries) / rate;
    json_t *result = json_pack("{s:s, s:s, s:i, s:i, s:i, s:i, s:i, s:f, s:f, s:f}", "device", b->device->description,
                               "compute_type", oq_compute_type_name(b->device), "width", (int)model->width, "mlp_width",
                               (int)model->mlp_width, "heads", (int)model->heads.heads, "kv_heads",
                               (int)model->heads.kv_heads, "group_size", (int)choose_grid(b, NULL).group_size,
                               "step_seconds", seconds, "floor_seconds", floor_seconds, "gemm_gflops", rate / 1e9);
    *json = oq_json_format(result);
    json_decref(result);
    return *json ? OQ_OK : OQ_NO_MEMORY(err);
}

static oq_status run(void *context, const oq_progress *progress, char **json, oq_error *err) {
    benchmark *b = context;
    if (b->tokens < 1 || b->tokens > 1 << 20 || b->steps < 1 || b->steps > 1 << 20)
        return OQ_FAIL(err, OQ_ERR_INPUT, "--tokens and --steps must be from 1 to %d", 1 << 20);
    if (!b->device_options.threads || b->device_options.threads > 1024)
        return OQ_FAIL(err, OQ_ERR_INPUT, "--threads must be from 1 to 1024");
    OQ_TRY(oq_open_device(&b->device_options, NULL, progress, &b->device, err));
    oq_status status = measure(b, json, err);
    b->device->ops->release(b->device, OQ_DEVICE_MEMORY, b->memory);
    oq_device_close(b->device);
    return status;
}

static void print_table(const void *context, const json_t *result) {
    const benchmark *b = context;
    double step = oq_number_in(result, "step_seconds"), floor_seconds = oq_number_in(result, "floor_seconds");
    printf("%s block, %d tokens, %s, %s\nstep %.2f ms, GEMM floor %.2f ms at %.0f GFLOP/s, ratio %.2f\n", b->shape,
           (int)b->tokens, text_at(result, "device"), text_at(result, "compute_type"), 1e3 * step, 1e3 * floor_seconds,
           oq_number_in(result, "gemm_gflops"), step / floor_seconds);
}

int main(int argc, char **argv) {
    static benchmark b = {.device_options = {.threads = OQ_AUTO}, .tokens = 512, .steps = 5};
    oq_device_options *device = &b.device_options;
    const oq_option flags[] = {
        {"--shape", "NAME", "tiny, 135m, 1b, 7b, 70b, qwen3.5-0.8b or qwen3.5-9b.", .field = &b.shape, OQ_TAKES_TEXT},
        {"--tokens", "N", "In the one window (default: 512).", .field = &b.tokens, OQ_TAKES_INTEGER},
        {"--steps", "N", "The fastest counts (default: 5).", .field = &b.steps, OQ_TAKES_INTEGER},
        {"--device", "NAME", "auto, cpu, cuda or cuda:N.", .field = &device->device, OQ_TAKES_TEXT},
        {"--compute-type", "T", "Of matrix products.", .field = &device->compute_type, OQ_TAKES_TEXT},
        {"--threads", "N", "CPU threads.", .field = &device->threads, OQ_TAKES_INTEGER},
    };
    const manual about = {.name = "step-bench",
                          .summary = "time a training step",
                          .usage = "--shape NAME [flags]\n\nTimes a training step of one block with random weights.",
                          .examples = "  step-bench --shape 7b --tokens 2048 --device cuda\n"};
    command step_bench = {about, .options = &b, .run = run, .print_table = print_table};
    for (size_t i = 0; i < OQ_COUNT(flags); i++)
        add_flag(&step_bench.about.table, flags[i]);
    return command_main(&step_bench, argc, argv);
}
