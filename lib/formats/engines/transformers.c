/* transformers 5, and GPTQModel, whose kernels it borrows for GPTQ and AWQ. */
#include "lib/formats/engines/rules.h"

/* Some families' initialisers read a layer's `weight`, which a packed one lacks. */
bool oq_needs_dequantize(const oq_scheme *scheme) {
    unsigned gaps = scheme->model->family->pytorch.gaps;
    bool has_weight = oq_is_w8a8(scheme) || oq_levels_of(scheme->grid.kind) == OQ_FP8_LEVELS;
    return gaps & OQ_DEQUANTIZED || (gaps & OQ_DEQUANTIZED_UNLESS_W8A8 && !has_weight);
}

static oq_status reads_compressed_tensors(const oq_survey *s, oq_error *err) {
    const oq_scheme *scheme = s->scheme;
    const char *family = scheme->model->family->model_type;
    if (oq_needs_dequantize(scheme) && s->mixed)
        return OQ_REFUSE("it takes one width for all of a %s model", family);
    if (oq_needs_dequantize(scheme) && scheme->activations.bits)
        return OQ_REFUSE("it does not apply these --abits in a %s model", family);
    if (scheme->kv_cache && scheme->model->family->pytorch.gaps & OQ_NO_KV_SCALES_IN_TRANSFORMERS)
        return OQ_REFUSE("it takes no scales for --kv-cache in a %s model", family);
    if (scheme->asymmetric_experts)
        return OQ_REFUSE("it takes no experts with zero points");
    if (s->expert_widths && scheme->activations.bits)
        return OQ_REFUSE("it does not apply %s to experts", scheme->name ? "this scheme's activations" : "--abits");
    if (s->expert_widths && scheme->grid.kind == OQ_NVFP4_GRID)
        return OQ_REFUSE("it decodes NVFP4 experts wrongly");
    return OQ_OK;
}

bool oq_needs_our_loader(const oq_survey *s) {
    oq_error reason;
    return oq_misses_experts(s) && s->format->kind == OQ_COMPRESSED_TENSORS && !s->ignored_experts &&
           reads_compressed_tensors(s, &reason) == OQ_OK;
}

oq_status oq_transformers_reads(const oq_survey *s, oq_error *err) {
    const oq_family *family = s->scheme->model->family;
    if (s->format->kind == OQ_DENSE)
        return s->scheme->activations.bits ? OQ_REFUSE("it leaves the activations in float") : OQ_OK;
    if (oq_misses_experts(s))
        return OQ_REFUSE("it takes no packed experts in a %s model; %s", family->model_type,
                         oq_needs_our_loader(s) ? "omniq.load, in Python, gets them there"
                                                : "--ignore experts leaves them in float");
    if (s->format->kind == OQ_COMPRESSED_TENSORS)
        return s->ignored_experts && family->experts_stored == OQ_FUSED_OR_NOT
                   ? OQ_REFUSE("it takes no ignored experts")
                   : reads_compressed_tensors(s, err);
    if (s->expert_widths)
        return OQ_REFUSE("it finds no experts in %s", s->format->name);
    if (s->format->kind == OQ_GPTQ && family->pytorch.gaps & OQ_NO_GPTQ_IN_TRANSFORMERS)
        return OQ_REFUSE("it takes no %s model in %s", family->model_type, s->format->name);
    return s->mixed ? OQ_REFUSE("it takes no mixed widths in gptq") : OQ_OK;
}

static bool needs_plain_kernel(const oq_survey *s) {
    return s->widths & OQ_WIDTH(4) && !oq_fast_kernels_take(s);
}

oq_status oq_gptqmodel_reads(const oq_survey *s, oq_error *err) {
    const oq_model *model = s->scheme->model;
    if (model->headless_class || model->family->pytorch.gaps & OQ_NOT_IN_GPTQMODEL || s->some_blocks_dense)
        return OQ_REFUSE("it does not find this model's layers");
    if (needs_plain_kernel(s) && !s->undecided)
        return OQ_REFUSE("its 4-bit kernels need groups of 32 to 256, and layers whose sizes are multiples of 32");
    return OQ_OK;
}

/* Where transformers would miss layers and run on random weights, a backend that it does not have stops it. */
const char *oq_backend_for(const oq_format *format, const oq_scheme *scheme) {
    oq_survey s = oq_survey_output(format, scheme);
    oq_error reason;
    if (oq_transformers_reads(&s, &reason) != OQ_OK)
        return "vllm";
    if (!needs_plain_kernel(&s))
        return NULL;
    return format->kind == OQ_AWQ ? "torch_awq" : "torch";
}
