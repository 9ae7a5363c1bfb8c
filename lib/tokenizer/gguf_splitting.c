#include "lib/tokenizer/gguf_splitting.h"

#include <stdlib.h>

const char *const oq_ggml_model_names[OQ_GGML_MODELS] = {
    [OQ_GGML_LLAMA] = "llama", [OQ_GGML_GPT2] = "gpt2", [OQ_GGML_GEMMA4] = "gemma4"};

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define SYMBOLS "| ?[^\\s\\p{L}\\p{N}]+"

#define LLAMA3_PATTERN CONTRACTION "|" LEAD "\\p{L}+|\\p{N}{1,3}" SYMBOLS "[\\r\\n]*" SPACES
#define TEKKEN_PATTERN LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER "*|\\p{N}" SYMBOLS "[\\r\\n/]*" SPACES
#define GPT4O_PATTERN                                                                                                  \
    LEAD UPPER "*" LOWER "+" CONTRACTION "?|" LEAD UPPER "+" LOWER "*" CONTRACTION "?|\\p{N}{1,3}" SYMBOLS             \
               "[\\r\\n/]*" SPACES

/* Seed's and DeepSeek's files hold CR and LF themselves, where the others have escapes. */
#define BARE_SPACES "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
#define SEED_PATTERN CONTRACTION "|[^\r\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\r\n]+" BARE_SPACES
#define DEEPSEEK3_PATTERN                                                                                              \
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"                  \
    "| ?[\\p{P}\\p{S}]+[\r\n]*" BARE_SPACES
#define HAN_AND_KANA_PATTERN "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
#define THOUSANDS_PATTERN "\\d{1,3}(?=(?:\\d{3})*\\b)"

/* A split at a regular expression, or without one, the spelling of bytes. */
typedef struct {
    const char *pattern;
    oq_split_behavior behavior;
    bool leaves_gaps; /* it matches spaces, but not all other text */
    bool quadratic;   /* so it is metered */
} step;

typedef struct {
    const char *names[9]; /* the first is written; llama.cpp gives the others the same rules */
    size_t n_steps;
    step steps[5];
    oq_splitting_defaults defaults;
} rules;

static const rules known[] = {
    {{"gpt-2", "phi-2", "mpt", "olmo", "jais"}, 2, .steps = {{.pattern = OQ_GPT2_PATTERN}}},
    {{"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "lfm2"},
     2,
     {{.pattern = LLAMA3_PATTERN}},
     {.ignore_merges = true, .adds_bos = true}},
    /* Only read, since llama.cpp b9222 leaves ignore_merges out of glm4. */
    {{"glm4", "glm5"}, 2, {{.pattern = LLAMA3_PATTERN}}, {.ignore_merges = true}},
    {{"dbrx", "smaug-bpe", "chatglm-bpe"}, 2, .steps = {{.pattern = LLAMA3_PATTERN}}},
    {{"qwen2", "deepseek-r1-qwen", "stablelm2"}, 2, .steps = {{.pattern = OQ_QWEN2_PATTERN}}},
    {{"qwen35"}, 2, .steps = {{.pattern = OQ_QWEN35_PATTERN}}},
    {{"seed-coder"}, 2, .steps = {{.pattern = SEED_PATTERN}}},
    {{"deepseek-v3"},
     4,
     .steps = {{.pattern = "\\p{N}{1,3}"},
               {.pattern = HAN_AND_KANA_PATTERN},
               {DEEPSEEK3_PATTERN, .leaves_gaps = true}}},
    {{"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"},
     3,
     .steps = {{.pattern = OQ_DIGIT_PATTERN}, {.pattern = OQ_GPT2_PATTERN}}},
    {{"falcon"},
     5,
     .steps = {{OQ_PUNCTUATION_PATTERN, .behavior = OQ_SPLIT_CONTIGUOUS},
               {.pattern = OQ_GPT2_PATTERN},
               {0},
               {OQ_DIGIT_PATTERN, .behavior = OQ_SPLIT_CONTIGUOUS},
               {.pattern = "[0-9][0-9][0-9]"}}},
    {{"tekken"}, 2, {{.pattern = TEKKEN_PATTERN}}, {.ignore_merges = true, .adds_bos = true}},
    {{"gpt-4o", "llama4", "minimax-m2"}, 2, .steps = {{.pattern = GPT4O_PATTERN}}},
    {{"tiny_aya", "cohere2moe"}, 3, .steps = {{THOUSANDS_PATTERN, .quadratic = true}, {.pattern = GPT4O_PATTERN}}},
};

bool oq_is_known_split(oq_span pattern) {
    for (const rules *r = known; r < known + OQ_COUNT(known); r++)
        for (const step *s = r->steps; s < r->steps + r->n_steps; s++)
            if (s->pattern && oq_span_equal(pattern, oq_span_of(s->pattern)))
                return !s->quadratic;
    return false;
}

static bool is_step(oq_stage_settings stage, step wanted) {
    if (!wanted.pattern)
        return stage.kind == OQ_STAGE_SPELL_BYTES;
    /* Keeping only the matches is the same as isolating them, for the expressions that match all text. */
    bool keeps_matches = stage.invert && stage.behavior == OQ_SPLIT_REMOVED && !wanted.leaves_gaps &&
                         strstr(wanted.pattern, "|\\s+(?!\\S)");
    return stage.kind == OQ_STAGE_SPLIT && stage.syntax == OQ_PATTERN_REGEX &&
           oq_span_equal(stage.pattern, oq_span_of(wanted.pattern)) &&
           (keeps_matches || stage.behavior == wanted.behavior);
}

static bool follows(const oq_tokenizer_parts *parts, const rules *candidate) {
    bool same = parts->pre_tokenizer.count == candidate->n_steps;
    for (size_t i = 0; same && i < candidate->n_steps; i++)
        same = is_step(oq_stages_settings(&parts->pre_tokenizer, i), candidate->steps[i]);
    return same;
}

/* Finds a token that is not added and that merges do not make, or leaves `found` empty. `lines_only` is for rules that
 * take each run of newlines whole: only tokens with newlines count, and they must hold nothing else. */
static oq_status find_unmerged(const oq_tokenizer_parts *parts, size_t rows, bool lines_only, oq_span *found,
                               oq_error *err) {
    oq_span *texts = calloc(rows + 1, sizeof *texts);
    if (!texts)
        return OQ_NO_MEMORY(err);
    oq_vocabulary_list(&parts->vocabulary, texts, rows);
    oq_buffer ids = {0};
    oq_status status = OQ_OK;
    *found = (oq_span){0};
    for (size_t id = 0; id < rows && status == OQ_OK && !found->size; id++) {
        oq_span text = texts[id];
        size_t newlines = 0;
        for (size_t i = 0; i < text.size; i++)
            newlines += text.data[i] == '\n';
        if (!(lines_only ? newlines : text.size) || oq_vocabulary_find(&parts->added, text) != OQ_NO_TOKEN)
            continue;
        ids.size = 0;
        status = oq_bpe_encode_by_merges(parts->bpe, text, &ids, err);
        bool is_made = ids.size == sizeof(int32_t) && *(const int32_t *)ids.data == (int32_t)id;
        if (!is_made || (lines_only && newlines < text.size))
            *found = text;
    }
    oq_buffer_free(&ids);
    free(texts);
    return status;
}

static oq_status name_byte_level(const oq_tokenizer_parts *parts, size_t rows, oq_gguf_splitting *splitting,
                                 oq_error *err) {
    /* llama.cpp leaves NFC out, which changes nothing in text that is already composed. */
    for (size_t i = 0; i < parts->normalizer.count; i++)
        if (oq_stages_settings(&parts->normalizer, i).kind != OQ_STAGE_NFC)
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "llama.cpp has no normalizer for byte-level BPE");
    bool ignore_merges = oq_bpe_options_of(parts->bpe).ignore_merges;
    const rules *found = NULL;
    for (const rules *r = known; r < known + OQ_COUNT(known); r++)
        if ((!found || found->defaults.ignore_merges != ignore_merges) && follows(parts, r))
            found = r;
    if (!found)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "its pre-tokenizer is none that omniq can name to llama.cpp (those of GPT-2, Llama 3, Qwen2, "
                       "Qwen3.5, Seed, DeepSeek-V3, SmolLM, Falcon, Mistral NeMo, GPT-4o and Tiny Aya)");
    /* ignore_merges changes nothing if merges make every token, as they do in gpt-oss. */
    oq_span unmerged = {0};
    if (found->defaults.ignore_merges != ignore_merges)
        OQ_TRY(find_unmerged(parts, rows, false, &unmerged, err));
    if (unmerged.size)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "its merges do not make the token \"%.*s\", and llama.cpp's rules \"%s\" have ignore_merges %s",
                       oq_quoted_size(unmerged), unmerged.data, found->names[0], ignore_merges ? "off" : "on");
    *splitting = (oq_gguf_splitting){.model = OQ_GGML_GPT2, .pre = found->names[0]};
    return OQ_OK;
}

/* False for a stage that does more than mark spaces and put one in front. */
static bool only_marks_spaces(const oq_stages *stages, bool *marked, bool *prefixed) {
    for (size_t i = 0; i < stages->count; i++) {
        oq_stage_settings stage = oq_stages_settings(stages, i);
        bool at_spaces = oq_span_equal(stage.pattern, OQ_SPAN(" ")) && !stage.invert;
        bool gives_mark = oq_span_equal(stage.content, OQ_SPAN(OQ_SPACE_MARK));
        if (stage.kind == OQ_STAGE_REPLACE && at_spaces && gives_mark)
            *marked = true;
        else if (stage.kind == OQ_STAGE_PREPEND && gives_mark && (!*prefixed || stage.if_absent))
            *prefixed = true;
        else if (stage.kind != OQ_STAGE_SPLIT || !at_spaces || !*marked) /* Gemma splits at spaces when none is left */
            return false;
    }
    return true;
}

/* Gemma 4's files differ from Gemma 3's in no setting. Its rules also force a BOS, so no other model gets them. */
static oq_status prefer_gemma4(const oq_tokenizer_parts *parts, size_t rows, oq_gguf_splitting *splitting,
                               oq_error *err) {
    if (splitting->space_prefix || !oq_bpe_has_merges(parts->bpe))
        return OQ_OK;
    oq_span unmerged;
    OQ_TRY(find_unmerged(parts, rows, true, &unmerged, err));
    if (!unmerged.size)
        *splitting = (oq_gguf_splitting){.model = OQ_GGML_GEMMA4, .pre = "gemma4"};
    return OQ_OK;
}

oq_status oq_name_splitting(const oq_tokenizer_parts *parts, size_t rows, bool splits_lines,
                            oq_gguf_splitting *splitting, oq_error *err) {
    for (size_t i = 0; i < parts->pre_tokenizer.count; i++)
        if (oq_stages_settings(&parts->pre_tokenizer, i).kind == OQ_STAGE_SPELL_BYTES)
            return name_byte_level(parts, rows, splitting, err);
    *splitting = (oq_gguf_splitting){.model = OQ_GGML_LLAMA, .pre = "default"};
    if (!oq_bpe_options_of(parts->bpe).byte_fallback)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "llama.cpp needs BPE that is byte-level or has byte fallback");
    bool marked = false;
    if (!only_marks_spaces(&parts->normalizer, &marked, &splitting->space_prefix) ||
        !only_marks_spaces(&parts->pre_tokenizer, &marked, &splitting->space_prefix) || !marked)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "with byte fallback, llama.cpp marks spaces and cannot normalize or split text in another way");
    return splits_lines ? prefer_gemma4(parts, rows, splitting, err) : OQ_OK;
}

static oq_status add_step(oq_stages *stages, step s, oq_error *err) {
    if (!s.pattern)
        return oq_stages_add_byte_level(stages, false, false, err);
    oq_stage_settings split = {.kind = OQ_STAGE_SPLIT,
                               .pattern = oq_span_of(s.pattern),
                               .syntax = OQ_PATTERN_REGEX,
                               .metered = s.quadratic,
                               .behavior = s.behavior};
    return oq_stages_add(stages, split, err);
}

static oq_status build_byte_level(const char *name, oq_stages *stages, oq_splitting_defaults *defaults, oq_error *err) {
    const rules *found = NULL;
    for (size_t i = 0; i < OQ_COUNT(known); i++)
        for (const char *const *other = known[i].names; *other; other++)
            found = strcmp(name, *other) == 0 ? &known[i] : found;
    if (!found)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "the pre-tokenizer \"%.100s\" is not supported", name);
    *defaults = found->defaults;
    for (const step *s = found->steps; s < found->steps + found->n_steps; s++)
        OQ_TRY(add_step(stages, *s, err));
    return OQ_OK;
}

oq_status oq_build_splitting(oq_gguf_splitting splitting, oq_tokenizer_parts *parts, oq_splitting_defaults *defaults,
                             oq_error *err) {
    if (splitting.model == OQ_GGML_GPT2)
        return build_byte_level(splitting.pre, &parts->pre_tokenizer, defaults, err);
    *defaults = (oq_splitting_defaults){.adds_bos = true};
    oq_stage_settings prepend = {.kind = OQ_STAGE_PREPEND, .content = OQ_SPAN(OQ_SPACE_MARK)};
    oq_stage_settings replace = {.kind = OQ_STAGE_REPLACE, .pattern = OQ_SPAN(" "), .content = prepend.content};
    if (splitting.model == OQ_GGML_LLAMA && splitting.space_prefix)
        OQ_TRY(oq_stages_add(&parts->normalizer, prepend, err));
    return oq_stages_add(&parts->normalizer, replace, err);
}
