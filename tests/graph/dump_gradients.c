/* dump-gradients MODEL BITS GROUP symmetric|asymmetric DIRECTORY: takes one step on block 0 from random parameters,
 * and writes what tests/python/test_gradients.py needs to repeat it in PyTorch. */
#include "tests/support/rig.h"
#include "tests/support/testing.h"

static void put(oq_tensor_writer *writer, const char *name, const float *values, size_t count) {
    oq_error err;
    if (writer->is_open)
        assert_ok(oq_writer_put(writer, name, "", values, &err));
    else
        oq_writer_declare(writer, name, "", "F32", OQ_VECTOR(count));
}

static void put_all(oq_tensor_writer *writer, const rig *r, const float *scales) {
    const oq_block *block = r->block;
    size_t tokens = r->job.settings.batch * block->shape.length, width = block->graph.nodes[0].width;
    put(writer, "input", oq_block_input(block), tokens * width);
    put(writer, "target", r->trainer->target, tokens * width);
    put(writer, "token_loss", r->trainer->token_loss, tokens);
    put(writer, "loss_scale", &r->trainer->state->loss_scale, 1);
    put(writer, "parameters", block->parameters, block->n_parameters);
    put(writer, "gradient", block->gradient, block->n_parameters);
    put(writer, "keep", block->clip, block->n_logits);
    put(writer, "scales", scales, block->let.n_scales);
    put(writer, "inverse_scales", scales + block->let.n_scales, block->let.n_scales);
}

int main(int argc, char **argv) {
    oq_error err;
    rig r;
    require(argc == 6);
    oq_calibrate_options options = rig_options(argv[1]);
    options.wbits = strtol(argv[2], NULL, 10);
    options.group_size = strtol(argv[3], NULL, 10);
    options.symmetric = strcmp(argv[4], "symmetric") == 0;
    options.format = "dense";
    rig_open(&r, options);
    rig_randomize(&r, 3);
    rig_load_batch(&r);
    oq_trainer_reset(r.trainer, 1, 1);
    rig_step(&r, OQ_FAKE_QUANT, OQ_LWC_AND_LET, 0);

    size_t count = r.block->let.n_scales;
    float *scales = calloc(2 * count, sizeof *scales);
    require(scales);
    for (size_t i = 0; i < count; i++) {
        scales[i] = r.block->parameters[r.block->n_logits + i];
        scales[count + i] = -scales[i];
    }
    r.job.device->ops->map(r.job.device, &(oq_map_op){2 * count, OQ_EXP, scales, scales});

    oq_tensor_writer writer = {0};
    uint64_t bytes;
    put_all(&writer, &r, scales);
    assert_ok(oq_writer_lay_out(&writer, 0, &bytes, &err));
    assert_ok(oq_writer_create(&writer, argv[5], NULL, &err));
    put_all(&writer, &r, scales);
    assert_ok(oq_writer_finish(&writer, &err));
    oq_writer_free(&writer);
    free(scales);
    rig_close(&r);
    return 0;
}
