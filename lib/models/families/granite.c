/* Granite: Llama with factors on the embedding, the scores, each branch and the logits. */
#include "lib/models/families/llama_layout.h"

static void read_config(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 4096,
                               .mlp_width = 11008,
                               .n_blocks = 32,
                               .vocabulary = 32000,
                               .max_positions = 2048,
                               .heads = {.heads = 32}};
    oq_read_llama_layout(config, model);
    oq_read_attention_bias(config, model);
    model->mlp_bias = oq_config_flag(config, "mlp_bias", false);
    model->embedding_scale = (float)oq_config_number(config, "embedding_multiplier", 1);
    model->attention.scale = (float)oq_config_number(config, "attention_multiplier", 1);
    model->residual_scale = (float)oq_config_number(config, "residual_multiplier", 1);
    model->logit_scale = (float)(1 / oq_config_number(config, "logits_scaling", 1));
}

static const oq_renaming factors[] = {{"embedding_scale", "embedding_multiplier"},
                                      {"attention.scale", "attention_multiplier"},
                                      {"residual_scale", "residual_multiplier"},
                                      {"logit_scale", "logits_scaling"}};

static json_t *mlx_keys(const oq_facts *facts) {
    json_t *keys = json_object();
    int failed = 0;
    for (size_t i = 0; i < OQ_COUNT(factors); i++) {
        double given = json_number_value(json_object_get(facts->config, factors[i].to));
        failed |= json_object_set_new(keys, factors[i].to, json_real(given > 0 ? given : 1));
    }
    return oq_json_unless(failed, keys);
}

static int describe(const oq_facts *facts, json_t *keys) {
    json_t *own = mlx_keys(facts);
    int failed = 0;
    for (size_t i = 0; i < OQ_COUNT(factors); i++)
        failed |= json_object_set(keys, factors[i].from, json_object_get(own, factors[i].to));
    json_decref(own);
    return failed;
}

static int restore(oq_gguf_contents file, json_t *config) {
    return oq_restore_keys(file, factors, OQ_COUNT(factors), config);
}

const oq_family oq_family_granite = {
    .model_type = "granite",
    .class_stem = "Granite",
    OQ_LLAMA_NAMES,
    .read_config = read_config,
    .build_block = oq_llama_block,
    .llama_cpp = {"granite", .rules.limits = OQ_ONLY_SILU, .pairs_neighbours = true, .rope_factors = OQ_ANY_FACTORS,
                  .describe = describe, .restore = restore},
    .mlx_lm = {true, .rules.limits = OQ_ONLY_SILU | OQ_HEADS_FILL_WIDTH, .keys = mlx_keys},
    .pytorch = {.vllm.limits = OQ_ONLY_SILU, .gaps = OQ_NOT_IN_GPTQMODEL},
    .tokenizer = {.overrules = true},
};
