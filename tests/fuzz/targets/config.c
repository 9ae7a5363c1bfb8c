/* config.json, and the blocks and the RoPE table that are built from it. */
#include <stdlib.h>

#include "lib/models/model.h"
#include "lib/models/rope.h"
#include "tests/fuzz/fuzz.h"

static oq_status build(const oq_model *model, oq_error *err) {
    enum { POSITIONS = 2 };
    oq_graph graph;
    OQ_TRY(oq_model_block(model, 0, &graph, err));
    OQ_TRY(oq_model_block(model, model->architecture.n_blocks - 1, &graph, err));
    const oq_rope_spec *rope = &model->architecture.rope;
    if (!rope->rotary_dim)
        return OQ_OK;
    oq_status status = OQ_OK;
    float *table = calloc(POSITIONS * rope->rotary_dim, sizeof *table);
    fuzz_require(table);
    oq_rope_table((oq_config){oq_model_text_config(model), &status, err}, rope, false, POSITIONS, table);
    free(table);
    return status;
}

FUZZ_TARGET(config) {
    fuzz_write("config.json", input);
    oq_model model = {0};
    oq_status status = oq_model_read_config(&model, ".", err);
    if (status == OQ_OK)
        status = build(&model, err);
    oq_model_free(&model);
    return status;
}
