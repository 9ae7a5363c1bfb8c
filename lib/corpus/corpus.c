#include "lib/corpus/corpus.h"

#include <stdlib.h>
#include <zlib.h>

#include "lib/corpus/npy.h"
#include "lib/corpus/padding.h"
#include "lib/tokenizer/tokenizer.h"

/* The sources read so far. They are all of one kind, so `ids` stays empty if there is text or a chat. */
typedef struct {
    const char *first_name;
    size_t n_sources;
    size_t vocabulary, window_length;
    oq_text_options options;
    oq_buffer text, ids;
    oq_chats chats;
    bool has_fields;
} gathering;

static oq_status end_with_blank_line(oq_buffer *text, oq_error *err) {
    size_t present = 0;
    while (present < 2 && present < text->size && text->data[text->size - 1 - present] == '\n')
        present++;
    return oq_buffer_append(text, "\n\n", 2 - present, err);
}

static oq_status gather_text(gathering *all, const char *name, oq_span bytes, oq_error *err) {
    if (all->text.size)
        OQ_TRY(end_with_blank_line(&all->text, err));
    return oq_append_document(name, bytes, all->options, &all->text, &all->has_fields, err);
}

static oq_status gather_windows(gathering *all, const char *name, oq_span bytes, oq_error *err) {
    size_t length, first = all->ids.size / sizeof(int32_t);
    OQ_TRY(oq_npy_read_windows(bytes, name, all->vocabulary, &all->ids, &length, err));
    if (all->window_length && length != all->window_length)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s has windows of %zu ids, but %s has windows of %zu; use one length", name,
                       length, all->first_name, all->window_length);
    all->window_length = length;
    oq_token_file file = {name, (const int32_t *)all->ids.data + first, all->ids.size / sizeof(int32_t) - first, length,
                          NULL};
    return oq_refuse_padding(file, all->chats.model, err);
}

static oq_status gather_bytes(gathering *all, const char *name, oq_source_kind kind, oq_span bytes, oq_error *err) {
    bool npy = kind == OQ_SOURCE_NPY;
    if (npy ? all->text.size || all->chats.ids.size : all->ids.size)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s holds token ids and %s holds text, which cannot be mixed; give one kind",
                       npy ? name : all->first_name, npy ? all->first_name : name);
    return npy ? gather_windows(all, name, bytes, err) : gather_text(all, name, bytes, err);
}

static oq_status gather(gathering *all, const oq_text_source *source, oq_error *err) {
    const oq_reader *reader = all->options.reader;
    oq_span loaded = {0};
    if (reader && reader->load && !source->data)
        OQ_TRY(reader->load(reader->context, source->name, all->options.is_scored, all->options.progress, &loaded.data,
                            &loaded.size, err));
    all->options.is_json = loaded.data != NULL;
    if (loaded.data)
        return gather_bytes(all, source->name,
                            oq_span_starts_with(loaded, OQ_SPAN(OQ_NPY_MAGIC)) ? OQ_SOURCE_NPY : OQ_SOURCE_TEXT, loaded,
                            err);
    oq_buffer bytes = {0};
    oq_source_kind kind;
    oq_status status = oq_source_load(source, &bytes, &kind, err);
    if (status == OQ_OK)
        status = gather_bytes(all, source->name, kind, (oq_span){bytes.data, bytes.size}, err);
    oq_buffer_free(&bytes);
    return status;
}

/* The windows get their BOS later, so the first chat gives up its own. */
static oq_status append_chats(const oq_buffer *chats, oq_corpus *corpus, oq_error *err) {
    const int32_t *ids = (const int32_t *)chats->data;
    size_t count = chats->size / sizeof *ids;
    if (!count)
        return OQ_OK;
    size_t skipped = !corpus->count && ids[0] == corpus->bos;
    int32_t *all = reallocarray(corpus->ids, corpus->count + count, sizeof *all);
    if (!all)
        return OQ_NO_MEMORY(err);
    memcpy(all + corpus->count, ids + skipped, (count - skipped) * sizeof *all);
    corpus->ids = all;
    corpus->count += count - skipped;
    return OQ_OK;
}

static oq_status tokenize(gathering *all, oq_corpus *corpus, oq_error *err) {
    oq_tokenizer_source model = all->chats.model;
    if (!all->chats.tokenizer)
        OQ_TRY(oq_tokenizer_open(model, &all->chats.tokenizer, err));
    oq_tokenizer *tokenizer = all->chats.tokenizer;
    corpus->bos = oq_tokenizer_bos(tokenizer);
    if (all->text.size)
        OQ_TRY(oq_tokenizer_encode(tokenizer, all->text.data, all->text.size, &corpus->ids, &corpus->count, err));
    OQ_TRY(append_chats(&all->chats.ids, corpus, err));
    oq_token_file file = {all->n_sources > 1 ? "the text" : all->first_name, corpus->ids, corpus->count, 0, tokenizer};
    OQ_TRY(oq_refuse_padding(file, model, err));
    if (!corpus->count)
        return OQ_FAIL(err, OQ_ERR_INPUT, "the tokenizer in %s knows none of the characters in %s; give other text",
                       model.path, all->first_name);
    int32_t highest = corpus->bos;
    for (size_t i = 0; i < corpus->count; i++)
        highest = corpus->ids[i] > highest ? corpus->ids[i] : highest;
    if ((size_t)highest >= all->vocabulary)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "the tokenizer in %s gives the id %d, outside the model's vocabulary of %zu; use the tokenizer "
                       "that belongs to these weights, or take tokens that were added later out of the text",
                       model.path, (int)highest, all->vocabulary);
    return OQ_OK;
}

oq_status oq_corpus_read(const oq_text_source *sources, size_t n_sources, oq_text_options options,
                         oq_tokenizer_source model, size_t vocabulary, oq_corpus *corpus, oq_error *err) {
    *corpus = (oq_corpus){.bos = -1};
    if (!n_sources)
        return OQ_FAIL(err, OQ_ERR_INPUT, "there is no text to read; name a .txt, .jsonl, .json, .csv or .npy file");
    gathering all = {.first_name = sources[0].name,
                     .n_sources = n_sources,
                     .vocabulary = vocabulary,
                     .options = options,
                     .chats = {.model = model,
                               .reader = options.reader,
                               .drops_roles = options.drops_roles,
                               .is_scored = options.is_scored}};
    all.options.chats = &all.chats;
    oq_status status = OQ_OK;
    for (size_t i = 0; i < n_sources && status == OQ_OK; i++)
        status = gather(&all, &sources[i], err);
    if (status == OQ_OK && options.field && !all.has_fields)
        status = OQ_FAIL(err, OQ_ERR_INPUT,
                         "--text-field would have no effect, since %s%s no records with named fields; leave it out, or "
                         "give a .jsonl, .json or .csv file that has them",
                         all.first_name, n_sources > 1 ? " and the other files have" : " has");
    if (status == OQ_OK && options.drops_roles && !all.chats.saw_roles)
        status =
            OQ_FAIL(err, OQ_ERR_INPUT, "--no-chat-template would have no effect, since %s%s no chats; leave it out",
                    all.first_name, n_sources > 1 ? " and the other files have" : " has");
    corpus->ids = (int32_t *)all.ids.data;
    corpus->count = all.ids.size / sizeof *corpus->ids;
    corpus->window_length = all.window_length;
    /* Whether a file ends in a newline is up to the editor, and should not change the ids. */
    while (all.text.size && all.text.data[all.text.size - 1] == '\n')
        all.text.size--;
    if (status == OQ_OK && (all.text.size || all.chats.ids.size))
        status = tokenize(&all, corpus, err);
    oq_buffer_free(&all.text);
    oq_chats_free(&all.chats);
    if (status == OQ_OK)
        corpus->crc32 = (uint32_t)crc32_z(0, (const Bytef *)corpus->ids, corpus->count * sizeof *corpus->ids);
    else
        oq_corpus_free(corpus);
    return status;
}

void oq_corpus_free(oq_corpus *corpus) {
    free(corpus->ids);
    *corpus = (oq_corpus){.bos = -1};
}
