/* What each engine takes of compressed-tensors, GPTQ, AWQ and dense outputs. A message gives the reason alone. */
#ifndef OQ_FORMATS_ENGINES_RULES_H
#define OQ_FORMATS_ENGINES_RULES_H

#include "lib/formats/format.h"

/* The facts about an output that the rules ask for. */
typedef struct {
    const oq_format *format;
    const oq_scheme *scheme;
    unsigned widths, expert_widths; /* bit n stands for n bits; the first has the experts' too */
    bool mixed;                     /* the widths differ, or will */
    bool undecided;                 /* a budget has yet to choose them, and will mind the kernels */
    bool ignored_experts, packed_head;
    size_t expert_block;    /* the last seen, counted from 1 */
    int expert_bits;        /* its width */
    bool some_blocks_dense; /* and packed, while others have experts */
    bool has_float_gates;   /* linears other than routers that always stay in float */
    bool ragged;            /* some layer's inputs or outputs are no multiple of 32 */
    oq_error split_stack;   /* empty, or which layers that read one input are not treated alike */
    oq_error ragged_stack;  /* empty, or which of them has zero points that do not end with a word */
    oq_error ragged_block;  /* empty, or which of them does not end with a block of FP8 */
} oq_survey;

#define OQ_WIDTH(bits) (1U << (bits))
#define OQ_REFUSE(...) OQ_FAIL(err, OQ_ERR_UNSUPPORTED, __VA_ARGS__)

/* It sees only shapes, and needs no grids in the model. */
oq_survey oq_survey_output(const oq_format *format, const oq_scheme *scheme);

oq_status oq_transformers_reads(const oq_survey *, oq_error *);
oq_status oq_gptqmodel_reads(const oq_survey *, oq_error *);
oq_status oq_vllm_reads(const oq_survey *, oq_error *);

/* vLLM looks up the layers that it joins by one name. */
oq_layer oq_as_vllm_joins(const oq_layer *layer);

/* In a model with experts it does not always trace such a name back, so a list of layers gains it. Nonzero without
 * memory. */
int oq_add_joined_names(const oq_model *model, json_t *names);

/* Engines nest the parts of a model with a vision tower in different ways, so of a name in its blocks only this end can
 * be relied on. In any other model it is the whole name. */
static inline const char *oq_reliable_name(const oq_family *family, const char *name) {
    return family->wrapper ? name + (strrchr(family->names.blocks, '.') + 1 - family->names.blocks) : name;
}

/* Whether transformers looks for the experts only in two tensors of floats, which this output lacks. */
static inline bool oq_misses_experts(const oq_survey *s) {
    return s->expert_widths && s->scheme->model->family->experts_stored != OQ_FUSED_OR_NOT;
}

/* Whether that is all that stops it, which `load` of the Python package makes up for. */
bool oq_needs_our_loader(const oq_survey *s);

/* Whether transformers must decode the compressed-tensors while loading, which it does with one grid for all. */
bool oq_needs_dequantize(const oq_scheme *scheme);

/* Whether the 4-bit kernels that GPTQModel picks on a CPU compute such groups and shapes. */
static inline bool oq_fast_kernels_take(const oq_survey *s) {
    return !s->ragged && s->scheme->grid.group_size >= 32 && s->scheme->grid.group_size <= 256;
}

/* The `backend` of a GPTQ or AWQ config, which only transformers reads, or NULL to leave it the choice. */
const char *oq_backend_for(const oq_format *format, const oq_scheme *scheme);

#endif
