#include "lib/models/adapter/settings.h"

#include <stdlib.h>

#define MERGE_FIRST "merge it with PEFT's merge_and_unload, and give that model"

static bool is_set(const json_t *value) {
    return json_is_true(value) || json_array_size(value) || json_is_object(value);
}

static void refuse_variants(oq_config config) {
    static const char *const variants[] = {"layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora",
                                           "arrow_config",      "monteclora_config",       "kasa_config"};
    /* These take the adapter's starting value out of the base's weights. */
    static const char *const starts[] = {"pissa", "olora", "corda", "astra", "loftq", "lora_ga"};
    const char *type = oq_config_text(config, "peft_type", "missing");
    const char *start = json_string_value(json_object_get(config.object, "init_lora_weights"));
    if (strcmp(type, "LORA") != 0)
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED, "peft_type is %s, and omniq merges only LORA; " MERGE_FIRST, type);
    for (size_t i = 0; i < OQ_COUNT(variants); i++)
        if (is_set(json_object_get(config.object, variants[i])))
            oq_config_refuse(config, OQ_ERR_UNSUPPORTED, "omniq does not merge an adapter with %s; " MERGE_FIRST,
                             variants[i]);
    for (size_t i = 0; start && i < OQ_COUNT(starts); i++)
        if (strncasecmp(start, starts[i], strlen(starts[i])) == 0)
            oq_config_refuse(
                config, OQ_ERR_UNSUPPORTED,
                "init_lora_weights is \"%s\", with which PEFT changes the base's weights too; " MERGE_FIRST, start);
}

static void compile(oq_config config, const char *key, const char *before, const char *regex,
                    oq_name_pattern *pattern) {
    if (*config.status != OQ_OK)
        return;
    json_t *text = json_sprintf("re:%s(%s)$", before, regex);
    *config.status =
        text ? oq_name_pattern_compile(pattern, json_string_value(text), config.err) : OQ_NO_MEMORY(config.err);
    if (*config.status != OQ_OK)
        oq_add_context(config.err, "%s", key);
    json_decref(text);
}

static double read_value(oq_config config, const char *key, bool is_rank) {
    const json_t *value = json_object_get(config.object, key);
    if (is_rank)
        return (double)oq_config_size(config, key, 8);
    if (value && !(json_is_number(value) && isfinite((float)json_number_value(value))))
        oq_config_refuse(config, OQ_ERR_INPUT, "%s must be a number that fits a float", key);
    return value ? json_number_value(value) : 8;
}

static void read_values(oq_config config, const char *key, const char *patterns_key, oq_module_values *values) {
    json_t *patterns = json_object_get(config.object, patterns_key);
    bool is_rank = strcmp(key, "r") == 0;
    values->otherwise = read_value(config, key, is_rank);
    values->patterns = calloc(json_object_size(patterns) + 1, sizeof *values->patterns);
    values->values = calloc(json_object_size(patterns) + 1, sizeof *values->values);
    if (oq_config_has(config, patterns_key) && !json_is_object(patterns))
        oq_config_refuse(config, OQ_ERR_INPUT, "%s must be an object", patterns_key);
    if (!values->patterns || !values->values) {
        oq_config_refuse(config, OQ_ERR_MEMORY, "out of memory");
        return;
    }
    for (void *at = json_object_iter(patterns); at; at = json_object_iter_next(patterns, at), values->count++) {
        compile(config, patterns_key, "(.*\\.)?", json_object_iter_key(at), &values->patterns[values->count]);
        values->values[values->count] =
            read_value(oq_config_within(config, patterns), json_object_iter_key(at), is_rank);
    }
}

oq_status oq_adapter_settings_read(oq_adapter_settings *settings, const char *directory, oq_error *err) {
    OQ_TRY(oq_path_join(&settings->path, directory, OQ_ADAPTER_CONFIG, err));
    OQ_TRY(oq_json_read(settings->path.text, &settings->config, err));
    oq_status status = OQ_OK;
    oq_config config = {settings->config, &status, err};
    refuse_variants(config);
    settings->rank_stabilized = oq_config_flag(config, "use_rslora", false);
    settings->dora = oq_config_flag(config, "use_dora", false);
    settings->has_bias = oq_config_flag(config, "lora_bias", false);
    read_values(config, "r", "rank_pattern", &settings->ranks);
    read_values(config, "lora_alpha", "alpha_pattern", &settings->alphas);
    const char *targets = json_string_value(json_object_get(settings->config, "target_modules"));
    const char *excluded = json_string_value(json_object_get(settings->config, "exclude_modules"));
    if (targets)
        compile(config, "target_modules", "", strcasecmp(targets, "all-linear") == 0 ? ".*" : targets,
                &settings->targets);
    if (excluded)
        compile(config, "exclude_modules", "", excluded, &settings->excluded);
    if (status != OQ_OK)
        oq_add_context(err, "%s", settings->path.text);
    return status;
}

static void free_values(oq_module_values *values) {
    for (size_t i = 0; i < values->count; i++)
        oq_name_pattern_free(&values->patterns[i]);
    free(values->patterns);
    free(values->values);
}

void oq_adapter_settings_free(oq_adapter_settings *settings) {
    free_values(&settings->ranks);
    free_values(&settings->alphas);
    oq_name_pattern_free(&settings->targets);
    oq_name_pattern_free(&settings->excluded);
    json_decref(settings->config);
    *settings = (oq_adapter_settings){0};
}

double oq_module_value(const oq_module_values *values, const char *module) {
    for (size_t i = 0; i < values->count; i++)
        if (oq_name_matches(&values->patterns[i], module))
            return values->values[i];
    return values->otherwise;
}

bool oq_name_ends_with(const char *name, const char *ending) {
    size_t start = strlen(name) - strlen(ending);
    return strlen(name) >= strlen(ending) && strcmp(name + start, ending) == 0 && (!start || name[start - 1] == '.');
}

bool oq_adapter_lists(const oq_adapter_settings *settings, const char *key, const char *name) {
    const json_t *list = json_object_get(settings->config, key);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_is_string(json_array_get(list, i)) &&
            oq_name_ends_with(name, json_string_value(json_array_get(list, i))))
            return true;
    return false;
}

static bool is_in_chosen_block(const json_t *chosen, const char *module) {
    const char *dot = strchr(module, '.');
    while (dot && (dot[1] < '0' || dot[1] > '9'))
        dot = strchr(dot + 1, '.');
    if (!dot || (!json_is_integer(chosen) && !json_array_size(chosen)))
        return true;
    json_int_t block = strtoll(dot + 1, NULL, 10);
    bool found = json_is_integer(chosen) && json_integer_value(chosen) == block;
    for (size_t i = 0; i < json_array_size(chosen); i++)
        found |= json_integer_value(json_array_get(chosen, i)) == block;
    return found;
}

bool oq_adapter_targets(const oq_adapter_settings *settings, const char *module) {
    if (settings->excluded.regex ? oq_name_matches(&settings->excluded, module)
                                 : oq_adapter_lists(settings, "exclude_modules", module))
        return false;
    if (settings->targets.regex)
        return oq_name_matches(&settings->targets, module);
    if (!json_is_array(json_object_get(settings->config, "target_modules")))
        return true; /* PEFT has defaults for each family */
    return oq_adapter_lists(settings, "target_modules", module) &&
           is_in_chosen_block(json_object_get(settings->config, "layers_to_transform"), module);
}
