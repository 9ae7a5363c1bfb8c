#include "lib/tokenizer/gguf_splitting.h"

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

/* A split at a regular expression, or without one, the spelling of bytes. */
typedef struct {
    const char *pattern;
    oq_split_behavior behavior;
} step;

typedef struct {
    const char *names[9]; /* the first is written; llama.cpp gives the others the same rules */
    size_t n_steps;
    step steps[5];
    oq_splitting_defaults defaults;
} rules;

static const rules known[] = {
    {{"gpt-2", "phi-2", "mpt", "olmo", "jais"}, 2, .steps = {{.pattern = OQ_GPT2_PATTERN}}},
    {{"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral"},
     2,
     {{.pattern = LLAMA3_PATTERN}},
     {.ignore_merges = true, .adds_bos = true}},
    {{"dbrx", "smaug-bpe"}, 2, .steps = {{.pattern = LLAMA3_PATTERN}}},
    {{"qwen2", "deepseek-r1-qwen", "stablelm2"}, 2, .steps = {{.pattern = OQ_QWEN2_PATTERN}}},
    {{"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"},
     3,
     .steps = {{.pattern = OQ_DIGIT_PATTERN}, {.pattern = OQ_GPT2_PATTERN}}},
    {{"falcon"},
     5,
     .steps = {{OQ_PUNCTUATION_PATTERN, OQ_SPLIT_CONTIGUOUS},
               {.pattern = OQ_GPT2_PATTERN},
               {0},
               {OQ_DIGIT_PATTERN, OQ_SPLIT_CONTIGUOUS},
               {.pattern = "[0-9][0-9][0-9]"}}},
    {{"tekken"}, 2, {{.pattern = TEKKEN_PATTERN}}, {.ignore_merges = true, .adds_bos = true}},
    {{"gpt-4o", "llama4"}, 2, .steps = {{.pattern = GPT4O_PATTERN}}},
};

bool oq_is_known_split(oq_span pattern) {
    for (const rules *r = known; r < known + OQ_COUNT(known); r++)
        for (const step *s = r->steps; s < r->steps + r->n_steps; s++)
            if (s->pattern && oq_span_equal(pattern, oq_span_of(s->pattern)))
                return true;
    return false;
}

static bool is_step(oq_stage_settings stage, step wanted) {
    if (!wanted.pattern)
        return stage.kind == OQ_STAGE_SPELL_BYTES;
    /* Keeping only the matches is the same as isolating them, for the expressions that match all text. */
    bool keeps_matches = stage.invert && stage.behavior == OQ_SPLIT_REMOVED && strstr(wanted.pattern, "|\\s+(?!\\S)");
    return stage.kind == OQ_STAGE_SPLIT && stage.syntax == OQ_PATTERN_REGEX &&
           oq_span_equal(stage.pattern, oq_span_of(wanted.pattern)) &&
           (keeps_matches || stage.behavior == wanted.behavior);
}

static bool follows(const oq_tokenizer_parts *parts, const rules *candidate) {
    bool same = parts->pre_tokenizer.count == candidate->n_steps &&
                oq_bpe_options_of(parts->bpe).ignore_merges == candidate->defaults.ignore_merges;
    for (size_t i = 0; same && i < candidate->n_steps; i++)
        same = is_step(oq_stages_settings(&parts->pre_tokenizer, i), candidate->steps[i]);
    return same;
}

static oq_status name_byte_level(const oq_tokenizer_parts *parts, oq_gguf_splitting *splitting, oq_error *err) {
    /* llama.cpp leaves NFC out, which changes nothing in text that is already composed. */
    for (size_t i = 0; i < parts->normalizer.count; i++)
        if (oq_stages_settings(&parts->normalizer, i).kind != OQ_STAGE_NFC)
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "llama.cpp has no normalizer for byte-level BPE");
    for (size_t i = 0; i < OQ_COUNT(known); i++)
        if (follows(parts, &known[i])) {
            *splitting = (oq_gguf_splitting){.byte_level = true, .pre = known[i].names[0]};
            return OQ_OK;
        }
    return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                   "its pre-tokenizer is none that omniq can name to llama.cpp (those of GPT-2, Llama 3, Qwen2, "
                   "SmolLM, Falcon, Mistral NeMo and GPT-4o)");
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

oq_status oq_name_splitting(const oq_tokenizer_parts *parts, oq_gguf_splitting *splitting, oq_error *err) {
    for (size_t i = 0; i < parts->pre_tokenizer.count; i++)
        if (oq_stages_settings(&parts->pre_tokenizer, i).kind == OQ_STAGE_SPELL_BYTES)
            return name_byte_level(parts, splitting, err);
    *splitting = (oq_gguf_splitting){.pre = "default"};
    if (!oq_bpe_options_of(parts->bpe).byte_fallback)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "llama.cpp needs BPE that is byte-level or has byte fallback");
    bool marked = false;
    if (!only_marks_spaces(&parts->normalizer, &marked, &splitting->space_prefix) ||
        !only_marks_spaces(&parts->pre_tokenizer, &marked, &splitting->space_prefix) || !marked)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "with byte fallback, llama.cpp marks spaces and cannot normalize or split text in another way");
    return OQ_OK;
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
        OQ_TRY(s->pattern ? oq_stages_add_regex_split(stages, oq_span_of(s->pattern), s->behavior, err)
                          : oq_stages_add_byte_level(stages, false, false, err));
    return OQ_OK;
}

oq_status oq_build_splitting(oq_gguf_splitting splitting, oq_tokenizer_parts *parts, oq_splitting_defaults *defaults,
                             oq_error *err) {
    if (splitting.byte_level)
        return build_byte_level(splitting.pre, &parts->pre_tokenizer, defaults, err);
    *defaults = (oq_splitting_defaults){.adds_bos = true};
    oq_stage_settings prepend = {.kind = OQ_STAGE_PREPEND, .content = OQ_SPAN(OQ_SPACE_MARK)};
    oq_stage_settings replace = {.kind = OQ_STAGE_REPLACE, .pattern = OQ_SPAN(" "), .content = prepend.content};
    if (splitting.space_prefix)
        OQ_TRY(oq_stages_add(&parts->normalizer, prepend, err));
    return oq_stages_add(&parts->normalizer, replace, err);
}
