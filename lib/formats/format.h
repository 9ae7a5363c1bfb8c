/* An output format: what it can hold, how it writes a quantized layer, and how it reads one back. */
#ifndef OQ_FORMATS_FORMAT_H
#define OQ_FORMATS_FORMAT_H

#include "lib/io/tensor_writer.h"
#include "lib/models/model.h"
#include "lib/progress.h"

typedef struct {
    oq_grid grid;             /* a group_size of 0 means whole rows */
    oq_float_type model_type; /* of most of the model's linear weights */
    oq_activation_grid activations;
    bool symmetric_experts; /* whatever `grid` says */
} oq_scheme;

/* The one scheme with quantized activations that engines compute in integers. */
static inline bool oq_is_w8a8(const oq_scheme *scheme) {
    return scheme->grid.bits == 8 && scheme->grid.symmetric && !scheme->grid.group_size &&
           scheme->activations.bits == 8;
}

/* The one in-memory form of a quantized layer, on the host. */
typedef struct {
    const oq_layer *layer;
    const uint8_t *codes;       /* [rows, columns] */
    const oq_group_grid *grids; /* [rows, groups] */
} oq_quantized;

typedef struct {
    const char *name;
    bool all_float32;       /* tensors that are not quantized are widened too */
    bool symmetric_experts; /* its engines take no others */

    /* Sees only shapes, so a run can be refused before it starts. The message gives the reason alone. */
    oq_status (*supports)(const oq_scheme *, const oq_layer *, oq_error *);
    void (*declare)(oq_tensor_writer *, const oq_scheme *, const oq_layer *);
    oq_status (*write)(oq_tensor_writer *, const oq_scheme *, const oq_quantized *, oq_error *);
    /* What the config will hold under `config_key`: an empty object for nothing, and NULL when memory runs out. */
    json_t *(*describe)(const oq_scheme *, const oq_model *);
    const char *config_key;
    const char *config_copy; /* a file that repeats it, or NULL */

    /* Notes what to know before loading such an output. */
    void (*warn)(const oq_scheme *, const oq_model *, const oq_progress *);

    /* The name is also the quant_method. A layer is packed if it has a tensor with the first of these endings. */
    const char *endings[6];
    /* Decodes into [rows, columns] floats; with `weights` NULL it only checks the config and the tensors. */
    oq_status (*read)(const oq_model *, const oq_layer *, float *weights, oq_error *);
    /* Optional. Sets the model's `activations`, and its `ignored` unless those are just the layers that are not packed.
     */
    oq_status (*read_activations)(oq_model *, oq_error *);
} oq_format;

extern const oq_format oq_format_compressed_tensors, oq_format_gptq, oq_format_dense;

/* NULL if there is none. */
const oq_format *oq_format_named(const char *name);

/* Reads the value of --format. NULL and "auto" give NULL. */
oq_status oq_format_parse(const char *name, const oq_format **format, oq_error *err);

/* Picks the format that `name` gives (NULL or "auto": the usual one for the model), and refuses a scheme that it cannot
 * hold, naming the formats that can. */
oq_status oq_format_choose(const char *name, const oq_model *model, const oq_scheme *scheme, const oq_format **format,
                           oq_error *err);

/* Notes what to know before loading such an output. */
void oq_format_warn(const oq_format *format, const oq_scheme *scheme, const oq_model *model,
                    const oq_progress *progress);

/* The names of the linear layers that are treated so, or NULL when memory runs out. */
json_t *oq_list_layers(const oq_model *model, oq_treatment treatment);

/* Helpers for the formats. A `group_size` of 0 means whole rows. */
size_t oq_layer_groups(const oq_layer *layer, size_t group_size);
oq_status oq_require_whole_groups(const oq_layer *layer, size_t group_size, oq_error *err);

/* Finds the optional tensor that gives each input's group, and checks its entries. `index` is NULL without one. */
oq_status oq_read_group_index(const oq_model *model, const oq_layer *layer, const char *ending, size_t groups,
                              const uint8_t **index, oq_error *err);

#endif
