#include "lib/formats/scheme.h"

#include "lib/formats/gguf/recipes.h"

static oq_grid choose_grid(const void *context, const oq_layer *layer) {
    const oq_scheme *scheme = context;
    oq_grid grid = scheme->grid;
    grid.symmetric |= scheme->symmetric_experts && layer->is_expert;
    return scheme->recipe ? oq_gguf_layer_grid(scheme->recipe, scheme->model, layer) : grid;
}

oq_grid_rule oq_scheme_rule(const oq_scheme *scheme) {
    return (oq_grid_rule){choose_grid, scheme};
}

oq_layer oq_scheme_outer(const oq_scheme *scheme, oq_outer which) {
    oq_layer layer = oq_model_outer(scheme->model, which);
    if (scheme->quantizes_tables && (which == OQ_EMBEDDING || which == OQ_HEAD))
        layer.grid = choose_grid(scheme, &layer);
    return layer;
}

typedef struct {
    oq_treatment treatment;
    json_t *names;
} listing;

static oq_status list_layer(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    const listing *l = context;
    bool listed = node->kind == OQ_NODE_LINEAR && layer->treatment == l->treatment;
    return listed && json_array_append_new(l->names, json_string(layer->name)) != 0 ? OQ_NO_MEMORY(err) : OQ_OK;
}

json_t *oq_list_layers(const oq_model *model, oq_treatment treatment) {
    listing l = {treatment, json_array()};
    oq_error no_memory;
    if (oq_model_each_layer(model, list_layer, &l, &no_memory) == OQ_OK)
        return l.names;
    json_decref(l.names);
    return NULL;
}
