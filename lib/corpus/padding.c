/* Ids come without their attention mask, so padding shows only as runs of one id. Text has runs too, of spaces or
 * dashes, but those lie anywhere in a window, and are never of the tokens that people pad with. */
#include "lib/corpus/padding.h"

#include <stdlib.h>
#include <string.h>

#include "lib/io/gguf.h"
#include "lib/io/json.h"
#include "lib/io/tensor_set.h"

enum { LONG_AT_AN_END = 4, LONG_ANYWHERE = 8, PERCENT_OF_OTHERS = 3, PERCENT_OF_BLANKS = 25 };

/* Of one id. An end run is two or more of it at a window's end, or three at its start: two may be a doubled BOS. */
typedef struct {
    size_t in_end_runs, end_runs, elsewhere;
    size_t longest_at_an_end, longest, longest_start;
    bool is_special; /* the model's padding or EOS */
    bool is_blank;   /* white space, with which code is indented */
} tally;

typedef struct {
    tally *of;
    size_t vocabulary;
} tallies;

/* The value is an id or a list of them. */
static void mark_special(tallies all, const json_t *value) {
    json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
    if (id >= 0 && (size_t)id < all.vocabulary)
        all.of[id].is_special = true;
    for (size_t i = 0; i < json_array_size(value); i++)
        mark_special(all, json_array_get(value, i));
}

static void mark_from_config(tallies all, const json_t *config) {
    mark_special(all, json_object_get(config, "pad_token_id"));
    mark_special(all, json_object_get(config, "eos_token_id"));
}

static oq_status mark_from_gguf(tallies all, const char *path, oq_error *err) {
    static const char *const keys[] = {OQ_GGML "padding_token_id", OQ_GGML "eos_token_id", OQ_GGML "eot_token_id"};
    oq_tensor_set file = {0};
    oq_status status = oq_tensor_set_open_gguf(&file, path, err);
    for (size_t i = 0; status == OQ_OK && i < OQ_COUNT(keys); i++)
        mark_special(all, json_object_get(oq_gguf_metadata(file.shards), keys[i]));
    oq_tensor_set_free(&file);
    return status;
}

static oq_status mark_from_model(tallies all, const char *model, oq_error *err) {
    static const char *const names[] = {"config.json", "generation_config.json"};
    oq_path gguf;
    if (oq_find_gguf(model, &gguf))
        return mark_from_gguf(all, gguf.text, err);
    for (size_t i = 0; i < OQ_COUNT(names); i++) {
        json_t *config = NULL;
        OQ_TRY(oq_json_read_if_present(model, names[i], &config, err));
        mark_from_config(all, config);
        mark_from_config(all, json_object_get(config, "text_config"));
        json_decref(config);
    }
    return OQ_OK;
}

static void count_runs(tallies all, const int32_t *ids, size_t first, size_t end) {
    for (size_t start = first, run; start < end; start += run) {
        for (run = 1; start + run < end && ids[start + run] == ids[start];)
            run++;
        tally *t = &all.of[ids[start]];
        if (run > 1 && ((start == first && run > 2) || start + run == end)) {
            t->end_runs++;
            t->in_end_runs += run;
            t->longest_at_an_end = run > t->longest_at_an_end ? run : t->longest_at_an_end;
        } else {
            t->elsewhere += run;
        }
        if (run > t->longest) {
            t->longest = run;
            t->longest_start = start;
        }
    }
}

/* The first of a run is not counted, since it may be a real EOS. An array that began as zeros is padded with 0. Any
 * other id must fill enough of the windows to move a score: a ruled line or an indent may meet a window's end too. */
static bool pads_windows(const tally *t, size_t id, size_t total) {
    size_t repeats = t->in_end_runs - t->end_runs;
    bool keeps_to_the_ends = repeats > t->elsewhere;
    if (!t->is_special && t->in_end_runs == total) /* there is no text that it could be padding */
        return false;
    if (!t->is_special && (id != 0 || t->is_blank))
        return keeps_to_the_ends && t->longest_at_an_end >= LONG_AT_AN_END && repeats >= LONG_ANYWHERE &&
               100 * repeats >= total * (t->is_blank ? PERCENT_OF_BLANKS : PERCENT_OF_OTHERS);
    return t->longest_at_an_end >= LONG_AT_AN_END || t->longest >= LONG_ANYWHERE ||
           (keeps_to_the_ends && repeats >= LONG_AT_AN_END);
}

/* As in <pad>, </s> and [PAD]. */
static bool is_marker(const char *token, size_t length) {
    return length > 2 && strspn(token, "<[") == 1 && strchr(">]", token[length - 1]);
}

/* A tokenizer may pad with a token that no config names. Ids need no tokenizer, so one that does not open is no fault.
 */
static oq_status mark_from_tokenizer(tallies all, oq_tokenizer_source model, oq_error *err) {
    oq_tokenizer *tokenizer = NULL;
    oq_status status = OQ_OK;
    for (size_t id = 0; id < all.vocabulary && status == OQ_OK; id++) {
        if (all.of[id].is_special || all.of[id].longest_at_an_end < LONG_AT_AN_END)
            continue;
        if (!tokenizer && oq_tokenizer_open(model, &tokenizer, err) != OQ_OK)
            return OQ_OK;
        char *token;
        size_t length;
        status = oq_tokenizer_decode(tokenizer, &(int32_t){(int32_t)id}, 1, &token, &length, err);
        if (status == OQ_OK) {
            all.of[id].is_special = is_marker(token, length);
            all.of[id].is_blank = length && strspn(token, " \t\r\n") == length;
            free(token);
        }
    }
    oq_tokenizer_close(tokenizer);
    return status;
}

static oq_status check_windows(tallies all, oq_token_file file, oq_tokenizer_source model, oq_error *err) {
    size_t length = file.window_length;
    for (size_t first = 0; first < file.count; first += length)
        count_runs(all, file.ids, first, first + length);
    OQ_TRY(mark_from_tokenizer(all, model, err));
    for (size_t id = 0; id < all.vocabulary; id++) {
        const tally *t = &all.of[id];
        if (pads_windows(t, id, file.count))
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "%s has padding, which would be trained on and scored as text: the id %zu stands %zu times "
                           "in a row from [%zu, %zu]; give the text itself, or fill the windows with real tokens: "
                           "t = ids[attention_mask == 1]; t[:len(t) // %zu * %zu].reshape(-1, %zu)",
                           file.name, id, t->longest, t->longest_start / length, t->longest_start % length, length,
                           length, length);
    }
    return OQ_OK;
}

/* A padded batch that was decoded spells its padding out. */
static oq_status check_spelling(oq_token_file file, int32_t id, const tally *t, oq_error *err) {
    char *token;
    size_t length;
    oq_status status = OQ_OK;
    OQ_TRY(oq_tokenizer_decode(file.tokenizer, &id, 1, &token, &length, err));
    if (is_marker(token, length) && (t->is_special || strcasestr(token, "pad")))
        status = OQ_FAIL(err, OQ_ERR_INPUT,
                         "%s has padding, which would be trained on and scored as text: %s stands %zu times in a row; "
                         "take it out, or decode the text again with skip_special_tokens=True",
                         file.name, token, t->longest);
    free(token);
    return status;
}

static oq_status check_text(tallies all, oq_token_file file, oq_error *err) {
    count_runs(all, file.ids, 0, file.count);
    for (size_t id = 0; id < all.vocabulary; id++)
        if (all.of[id].longest >= LONG_ANYWHERE)
            OQ_TRY(check_spelling(file, (int32_t)id, &all.of[id], err));
    return OQ_OK;
}

oq_status oq_refuse_padding(oq_token_file file, oq_tokenizer_source model, oq_error *err) {
    tallies all = {NULL, 1};
    for (size_t i = 0; i < file.count; i++)
        all.vocabulary = (size_t)file.ids[i] < all.vocabulary ? all.vocabulary : (size_t)file.ids[i] + 1;
    all.of = calloc(all.vocabulary, sizeof *all.of);
    oq_status status = all.of ? mark_from_model(all, model.path, err) : OQ_NO_MEMORY(err);
    if (status == OQ_OK)
        status = file.tokenizer ? check_text(all, file, err) : check_windows(all, file, model, err);
    free(all.of);
    return status;
}
