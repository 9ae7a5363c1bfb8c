#include "lib/eval/continuation.h"

#include <stdlib.h>

#include "kernels/sizes.h"
#include "lib/eval/generator.h"
#include "lib/eval/stop_tokens.h"
#include "lib/notify.h"
#include "lib/tokenizer/tokenizer.h"

typedef enum { STOPPED_AT_COUNT, STOPPED_AT_EOS, STOPPED_AT_POSITIONS } stop_reason;
static const char *const stop_names[] = {"max_new_tokens", "eos", "positions"};

typedef struct {
    const oq_checkpoint *checkpoint;
    const char *name, *stage;
    json_t *stop_tokens;
    int32_t *ids; /* the prompt, and then the continuation */
    size_t length, most;
    stop_reason stop;
} writer;

typedef struct {
    const oq_prompt_job *job;
    const oq_progress *progress;
    oq_tokenizer *tokenizer;
    int32_t *prompt;
    size_t prompt_length;
    bool adds_bos;
    writer writers[2];
    size_t n_writers;

    oq_generator generator;
    const writer *current;
    double work_done; /* in tokens times blocks */
} prompting;

static oq_status encode_prompt(prompting *p, oq_error *err) {
    const char *text = p->job->prompt;
    size_t count;
    oq_status status = oq_tokenizer_open(p->job->model->model.tokenizer_directory.text, &p->tokenizer, err);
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

static oq_status start_text(const prompting *p, writer *w, oq_error *err) {
    const oq_architecture *model = &w->checkpoint->model.architecture;
    if (p->prompt_length >= model->max_positions)
        return OQ_FAIL(err, OQ_ERR_INPUT, "--prompt has %zu tokens, and %s has only %zu positions; give a shorter one",
                       p->prompt_length, w->name, model->max_positions);
    w->length = p->prompt_length;
    w->most = smaller(w->length + p->job->max_new_tokens, model->max_positions);
    w->ids = calloc(w->most, sizeof *w->ids);
    if (!w->ids)
        return OQ_NO_MEMORY(err);
    w->ids[0] = oq_tokenizer_bos(p->tokenizer);
    memcpy(w->ids + p->adds_bos, p->prompt, (w->length - p->adds_bos) * sizeof *w->ids);
    for (size_t i = 0; i < w->length; i++)
        if ((size_t)w->ids[i] >= model->vocabulary)
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "the tokenizer gives the id %d for --prompt, outside the model's vocabulary of %zu; use the "
                           "tokenizer that belongs to these weights",
                           (int)w->ids[i], model->vocabulary);
    return OQ_OK;
}

/* The last token is never fed back in. */
static oq_status plan(prompting *p, const writer *w, oq_error *err) {
    return oq_generator_plan(&p->generator, p->job->device, w->checkpoint, w->most - 1, err);
}

static oq_status prepare(prompting *p, writer *w, oq_error *err) {
    OQ_TRY(start_text(p, w, err));
    OQ_TRY(oq_read_stop_tokens(w->checkpoint, &w->stop_tokens, err));
    OQ_TRY(plan(p, w, err));
    return oq_check_fit(p->job->device, p->generator.need, oq_host_room(NULL, OQ_AUTO),
                        "use a shorter --prompt, a smaller --max-new-tokens, or another --device", err);
}

static oq_status block_done(void *context, oq_error *err) {
    prompting *p = context;
    const writer *w = p->current;
    double tokens = (double)(w->most - p->prompt_length) * (double)(p->prompt_length + w->most - 1) / 2;
    p->work_done += (double)w->length;
    return oq_advance(p->progress, w->stage, p->work_done / tokens / (double)w->checkpoint->model.architecture.n_blocks,
                      err);
}

static oq_status write_text(prompting *p, writer *w, oq_error *err) {
    p->current = w;
    p->work_done = 0;
    OQ_TRY(plan(p, w, err));
    OQ_TRY(oq_generator_open(&p->generator, p->progress, err));
    while (w->length < w->most) {
        oq_windows text = {.ids = w->ids, .count = 1, .length = w->length};
        OQ_TRY(oq_generator_next(&p->generator, text, block_done, p, &w->ids[w->length], err));
        if (oq_is_stop_token(w->stop_tokens, w->ids[w->length++])) {
            w->stop = STOPPED_AT_EOS;
            return OQ_OK;
        }
    }
    if (w->length - p->prompt_length < p->job->max_new_tokens) {
        w->stop = STOPPED_AT_POSITIONS;
        oq_note(p->progress, "%s stopped at the end of its %zu positions", w->name, w->most);
    }
    return OQ_OK;
}

static json_t *list_of(const int32_t *ids, size_t count) {
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        if (json_array_append_new(list, json_integer(ids[i])) != 0) {
            json_decref(list);
            return NULL;
        }
    return list;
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

static oq_status report_text(const prompting *p, const writer *w, const char *prefix, json_t *result, oq_error *err) {
    const int32_t *ids = w->ids + p->prompt_length;
    size_t count = w->length - p->prompt_length, length;
    char *text;
    OQ_TRY(oq_tokenizer_decode(p->tokenizer, ids, count - (w->stop == STOPPED_AT_EOS), &text, &length, err));
    json_t *keys = json_pack("{s+:o, s+:o, s+:s}", prefix, "continuation", string_without_nul(text, length), prefix,
                             "tokens", list_of(ids, count), prefix, "stop", stop_names[w->stop]);
    free(text);
    return json_object_update_new(result, keys) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

static oq_status report(const prompting *p, json_t **result, oq_error *err) {
    const writer *model = &p->writers[0], *reference = &p->writers[1];
    *result = json_pack("{s:s, s:o}", "prompt", p->job->prompt, "prompt_tokens", list_of(model->ids, p->prompt_length));
    OQ_TRY(report_text(p, model, "", *result, err));
    if (p->n_writers == 1)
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
    for (size_t i = 0; i < p->n_writers; i++)
        OQ_TRY(prepare(p, &p->writers[i], err));
    for (size_t i = 0; i < p->n_writers; i++)
        OQ_TRY(oq_checkpoint_check_values(p->writers[i].checkpoint, p->progress, NULL, err));
    for (size_t i = 0; i < p->n_writers; i++) {
        oq_status status = write_text(p, &p->writers[i], err);
        oq_generator_close(&p->generator);
        OQ_TRY(status);
    }
    return report(p, result, err);
}

oq_status oq_continue_prompt(const oq_prompt_job *job, const oq_progress *progress, json_t **result, oq_error *err) {
    prompting p = {
        .job = job,
        .progress = progress,
        .writers = {{.checkpoint = job->model, .name = "the model", .stage = "continuing the prompt"},
                    {.checkpoint = job->reference, .name = "the reference", .stage = "running the reference"}},
        .n_writers = job->reference ? 2 : 1,
    };
    *result = NULL;
    oq_status status = run(&p, result, err);
    if (status != OQ_OK) {
        json_decref(*result);
        *result = NULL;
    }
    for (size_t i = 0; i < p.n_writers; i++) {
        json_decref(p.writers[i].stop_tokens);
        free(p.writers[i].ids);
    }
    free(p.prompt);
    oq_tokenizer_close(p.tokenizer);
    return status;
}
