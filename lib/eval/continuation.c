#include "lib/eval/continuation.h"

#include <stdlib.h>

#include "kernels/sizes.h"
#include "lib/eval/generator.h"
#include "lib/io/gguf.h"
#include "lib/io/json.h"
#include "lib/notify.h"
#include "lib/tokenizer/tokenizer.h"

/* ---- The tokens with which a model ends its text ---- */

/* The key holds one id or a list of them, or is missing. */
static oq_status add_ids(json_t *ids, const json_t *object, const char *key, oq_error *err) {
    json_t *value = json_object_get(object, key);
    int failed =
        json_is_array(value) ? json_array_extend(ids, value) : json_is_integer(value) && json_array_append(ids, value);
    return failed ? OQ_NO_MEMORY(err) : OQ_OK;
}

static oq_status add_from_gguf(json_t *ids, const oq_model *model, oq_error *err) {
    static const char *const keys[] = {OQ_GGML "eos_token_id", OQ_GGML "eot_token_id", OQ_GGML "eom_token_id"};
    for (size_t i = 0; i < OQ_COUNT(keys); i++)
        OQ_TRY(add_ids(ids, oq_gguf_metadata(model->tensors.shards), keys[i], err));
    return OQ_OK;
}

/* The first config that names any overrules the others, as in transformers. */
static oq_status add_from_configs(json_t *ids, const oq_model *model, oq_error *err) {
    json_t *generation = NULL;
    const char *name = "generation_config.json";
    oq_status status = oq_json_read_if_present(oq_model_directory_of(model, name), name, &generation, err);
    const json_t *configs[] = {generation, model->config, oq_model_text_config(model)};
    for (size_t i = 0; i < OQ_COUNT(configs) && status == OQ_OK && !json_array_size(ids); i++)
        status = add_ids(ids, configs[i], "eos_token_id", err);
    json_decref(generation);
    return status;
}

/* Gives a JSON array of ids, which may be empty. Release it after a failure too. */
static oq_status read_stop_tokens(const oq_checkpoint *checkpoint, json_t **ids, oq_error *err) {
    *ids = json_array();
    if (!*ids)
        return OQ_NO_MEMORY(err);
    return (checkpoint->format == &oq_format_gguf ? add_from_gguf : add_from_configs)(*ids, &checkpoint->model, err);
}

static bool is_stop_token(const json_t *ids, int32_t token) {
    for (size_t i = 0; i < json_array_size(ids); i++)
        if (json_is_integer(json_array_get(ids, i)) && json_integer_value(json_array_get(ids, i)) == token)
            return true;
    return false;
}

/* ---- The continuations ---- */

typedef enum { STOPPED_AT_COUNT, STOPPED_AT_EOS, STOPPED_AT_POSITIONS } stop_reason;
static const char *const stop_names[] = {"max_new_tokens", "eos", "positions"};

typedef struct {
    const oq_checkpoint *checkpoint;
    const char *name, *stage;
    json_t *stop_tokens;
    int32_t *ids; /* the prompt, and then the continuation */
    size_t length, most;
    stop_reason stop;
} sequence;

typedef struct {
    const oq_prompt_job *job;
    const oq_progress *progress;
    oq_tokenizer *tokenizer;
    int32_t *prompt;
    size_t prompt_length;
    bool adds_bos;
    sequence sequences[2];
    size_t n_sequences;

    oq_generator generator;
    const sequence *current;
    size_t blocks_done;
} prompting;

static oq_status encode_prompt(prompting *p, oq_error *err) {
    const char *text = p->job->prompt;
    size_t count;
    oq_status status = oq_tokenizer_open(oq_model_tokenizer(&p->job->model->model), &p->tokenizer, err);
    if (status == OQ_OK)
        status = oq_tokenizer_encode(p->tokenizer, text, strlen(text), &p->prompt, &count, err);
    if (status != OQ_OK) {
        oq_add_context(err, "cannot turn --prompt into tokens");
        return status;
    }
    if (!count)
        return OQ_FAIL(err, OQ_ERR_INPUT, "the tokenizer knows none of the characters in --prompt; give other text");
    /* A prompt written out from a chat template brings its own BOS. */
    p->adds_bos = oq_tokenizer_bos(p->tokenizer) >= 0 && p->prompt[0] != oq_tokenizer_bos(p->tokenizer);
    p->prompt_length = count + p->adds_bos;
    return OQ_OK;
}

static oq_status start_text(const prompting *p, sequence *s, oq_error *err) {
    const oq_architecture *model = &s->checkpoint->model.architecture;
    if (p->prompt_length >= model->max_positions)
        return OQ_FAIL(err, OQ_ERR_INPUT, "--prompt has %zu tokens, and %s has only %zu positions; give a shorter one",
                       p->prompt_length, s->name, model->max_positions);
    s->length = p->prompt_length;
    s->most = smaller(s->length + p->job->max_new_tokens, model->max_positions);
    s->ids = calloc(s->most, sizeof *s->ids);
    if (!s->ids)
        return OQ_NO_MEMORY(err);
    s->ids[0] = oq_tokenizer_bos(p->tokenizer);
    memcpy(s->ids + p->adds_bos, p->prompt, (s->length - p->adds_bos) * sizeof *s->ids);
    for (size_t i = 0; i < s->length; i++)
        if ((size_t)s->ids[i] >= model->vocabulary)
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "the tokenizer gives the id %d for --prompt, outside the model's vocabulary of %zu; use the "
                           "tokenizer that belongs to these weights",
                           (int)s->ids[i], model->vocabulary);
    return OQ_OK;
}

/* The last token is never fed back in. */
static oq_status plan(prompting *p, const sequence *s, oq_error *err) {
    return oq_generator_plan(&p->generator, p->job->device, s->checkpoint, s->most - 1, err);
}

static oq_status prepare(prompting *p, sequence *s, oq_error *err) {
    OQ_TRY(start_text(p, s, err));
    OQ_TRY(read_stop_tokens(s->checkpoint, &s->stop_tokens, err));
    OQ_TRY(plan(p, s, err));
    return oq_check_fit(p->job->device, p->generator.need, oq_host_room(NULL, OQ_AUTO),
                        "use a shorter --prompt, a smaller --max-new-tokens, or another --device", err);
}

static oq_status block_done(void *context, oq_error *err) {
    prompting *p = context;
    const sequence *s = p->current;
    size_t blocks = (s->most - p->prompt_length) * s->checkpoint->model.architecture.n_blocks;
    return oq_advance(p->progress, s->stage, (double)++p->blocks_done / (double)blocks, err);
}

static oq_status generate(prompting *p, sequence *s, oq_error *err) {
    p->current = s;
    p->blocks_done = 0;
    OQ_TRY(plan(p, s, err));
    OQ_TRY(oq_generator_open(&p->generator, p->progress, err));
    while (s->length < s->most) {
        oq_windows text = {.ids = s->ids, .count = 1, .length = s->length};
        OQ_TRY(oq_generator_next(&p->generator, text, block_done, p, &s->ids[s->length], err));
        if (is_stop_token(s->stop_tokens, s->ids[s->length++])) {
            s->stop = STOPPED_AT_EOS;
            if (s->length == p->prompt_length + 1)
                oq_note(p->progress,
                        "note: %s stopped at once: its first token ends the text. A chat model may need the prompt "
                        "spelled out as in its chat template",
                        s->name);
            return OQ_OK;
        }
    }
    if (s->length - p->prompt_length < p->job->max_new_tokens) {
        s->stop = STOPPED_AT_POSITIONS;
        oq_note(p->progress, "%s stopped at the end of its %zu positions", s->name, s->most);
    }
    return OQ_OK;
}

static json_t *list_of(const int32_t *ids, size_t count) {
    json_t *list = json_array();
    int failed = 0;
    for (size_t i = 0; i < count; i++)
        failed |= json_array_append_new(list, json_integer(ids[i]));
    return oq_json_unless(failed, list);
}

/* Many readers of JSON refuse U+0000, Jansson among them. */
static json_t *string_without_nul(const char *text, size_t length) {
    char *copy = malloc(3 * length + 1), *end = copy;
    for (size_t i = 0; copy && i < length; i++)
        end = text[i] ? mempcpy(end, text + i, 1) : mempcpy(end, "\ufffd", 3);
    json_t *string = copy ? json_stringn(copy, (size_t)(end - copy)) : NULL;
    free(copy);
    return string;
}

static oq_status report_text(const prompting *p, const sequence *s, const char *prefix, json_t *result, oq_error *err) {
    const int32_t *ids = s->ids + p->prompt_length;
    size_t count = s->length - p->prompt_length, length;
    char *text;
    OQ_TRY(oq_tokenizer_decode(p->tokenizer, ids, count - (s->stop == STOPPED_AT_EOS), &text, &length, err));
    json_t *keys = json_pack("{s+:o, s+:o, s+:s}", prefix, "continuation", string_without_nul(text, length), prefix,
                             "tokens", list_of(ids, count), prefix, "stop", stop_names[s->stop]);
    free(text);
    return json_object_update_new(result, keys) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

static oq_status report(const prompting *p, json_t **result, oq_error *err) {
    const sequence *model = &p->sequences[0], *reference = &p->sequences[1];
    *result = json_pack("{s:s, s:o}", "prompt", p->job->prompt, "prompt_tokens", list_of(model->ids, p->prompt_length));
    OQ_TRY(report_text(p, model, "", *result, err));
    if (p->n_sequences == 1)
        return OQ_OK;
    OQ_TRY(report_text(p, reference, "reference_", *result, err));
    size_t same = p->prompt_length;
    while (same < smaller(model->length, reference->length) && model->ids[same] == reference->ids[same])
        same++;
    json_t *agreeing = json_integer((json_int_t)(same - p->prompt_length));
    return json_object_set_new(*result, "agreeing_tokens", agreeing) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

static oq_status run(prompting *p, json_t **result, oq_error *err) {
    OQ_TRY(encode_prompt(p, err));
    for (size_t i = 0; i < p->n_sequences; i++)
        OQ_TRY(prepare(p, &p->sequences[i], err));
    for (size_t i = 0; i < p->n_sequences; i++)
        OQ_TRY(oq_checkpoint_check_values(p->sequences[i].checkpoint, p->progress, NULL, err));
    for (size_t i = 0; i < p->n_sequences; i++) {
        oq_status status = generate(p, &p->sequences[i], err);
        oq_generator_close(&p->generator);
        OQ_TRY(status);
    }
    return report(p, result, err);
}

oq_status oq_continue_prompt(const oq_prompt_job *job, const oq_progress *progress, json_t **result, oq_error *err) {
    prompting p = {
        .job = job,
        .progress = progress,
        .sequences = {{.checkpoint = job->model, .name = "the model", .stage = "continuing the prompt"},
                      {.checkpoint = job->reference, .name = "the reference", .stage = "running the reference"}},
        .n_sequences = job->reference ? 2 : 1,
    };
    *result = NULL;
    oq_status status = run(&p, result, err);
    *result = oq_json_unless(status != OQ_OK, *result);
    for (size_t i = 0; i < p.n_sequences; i++) {
        json_decref(p.sequences[i].stop_tokens);
        free(p.sequences[i].ids);
    }
    free(p.prompt);
    oq_tokenizer_close(p.tokenizer);
    return status;
}
