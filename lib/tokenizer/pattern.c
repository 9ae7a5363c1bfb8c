#include "lib/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

#include "lib/tokenizer/oniguruma.h"

/* Real patterns take a few tens of steps for each byte. */
enum { LONGEST_PATTERN = 16384, STEPS_PER_BYTE = 1000, FREE_STEPS = 1 << 22, FREE_HEAP_KIB = 1 << 16 };

struct oq_pattern {
    pcre2_code *code;
    pcre2_match_data *result;
    pcre2_match_context *limits;
};

static oq_status fail_with_code(int code, oq_status status, oq_error *err) {
    if (code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED)
        return OQ_NO_MEMORY(err);
    PCRE2_UCHAR reason[256] = "";
    pcre2_get_error_message(code, reason, sizeof reason);
    return OQ_FAIL(err, status, "%s", (const char *)reason);
}

static oq_status compile(oq_pattern *pattern, oq_span source, uint32_t options, oq_error *err) {
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    if (!context)
        return OQ_NO_MEMORY(err);
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    int problem;
    PCRE2_SIZE offset;
    pattern->code = pcre2_compile((PCRE2_SPTR)source.data, source.size, options, &problem, &offset, context);
    pcre2_compile_context_free(context);
    if (!pattern->code)
        return fail_with_code(problem, OQ_ERR_UNSUPPORTED, err);
    pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE); /* where this fails, the interpreter runs */
    pattern->result = pcre2_match_data_create(1, NULL);
    pattern->limits = pcre2_match_context_create(NULL);
    return pattern->result && pattern->limits ? OQ_OK : OQ_NO_MEMORY(err);
}

static oq_status compile_regex(oq_pattern *pattern, oq_span source, bool metered, oq_error *err) {
    uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NO_AUTO_CAPTURE | PCRE2_NEVER_BACKSLASH_C |
                       (metered ? PCRE2_AUTO_CALLOUT : 0);
    oq_buffer translated = {0};
    oq_status status = oq_translate_oniguruma(source, &translated, err);
    if (status == OQ_OK)
        status = compile(pattern, (oq_span){translated.data, translated.size}, options, err);
    oq_buffer_free(&translated);
    return status;
}

oq_status oq_pattern_compile(oq_span source, oq_pattern_syntax syntax, bool metered, oq_pattern **pattern,
                             oq_error *err) {
    if (source.size > LONGEST_PATTERN)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "a pattern of more than %d bytes is not supported", LONGEST_PATTERN);
    *pattern = calloc(1, sizeof **pattern);
    if (!*pattern)
        return OQ_NO_MEMORY(err);
    oq_status status = syntax == OQ_PATTERN_REGEX ? compile_regex(*pattern, source, metered, err)
                                                  : compile(*pattern, source, PCRE2_UTF | PCRE2_LITERAL, err);
    if (status != OQ_OK) {
        oq_add_context(err, "pattern \"%.*s\"", oq_quoted_size(source), source.data);
        oq_pattern_free(*pattern);
        *pattern = NULL;
    }
    return status;
}

void oq_pattern_free(oq_pattern *pattern) {
    if (!pattern)
        return;
    pcre2_match_context_free(pattern->limits);
    pcre2_match_data_free(pattern->result);
    pcre2_code_free(pattern->code);
    free(pattern);
}

typedef struct {
    oq_meter *meter;
    size_t position;
} metering;

/* Runs before each item of a metered pattern. PCRE2's own limit starts afresh at every character, and counts a scan of
 * any length as one step; here each byte that is passed is a step too. */
static int count_steps(pcre2_callout_block *block, void *context) {
    metering *m = context;
    m->meter->steps += 1 + (block->current_position > m->position ? block->current_position - m->position : 0);
    m->position = block->current_position;
    return m->meter->steps > FREE_STEPS + STEPS_PER_BYTE * m->meter->text_bytes ? PCRE2_ERROR_CALLOUT : 0;
}

static int search(oq_pattern *pattern, oq_span text, size_t from, oq_meter *meter) {
    pcre2_set_callout(pattern->limits, count_steps, &(metering){meter, from});
    /* The allowance grows with the text, so that one long match passes and runaway backtracking does not. */
    uint64_t steps = 10000000 + 16 * (uint64_t)text.size;
    uint32_t limit = steps < UINT32_MAX ? (uint32_t)steps : UINT32_MAX;
    pcre2_set_match_limit(pattern->limits, limit);
    pcre2_set_depth_limit(pattern->limits, limit);
    pcre2_set_heap_limit(pattern->limits, FREE_HEAP_KIB + (uint32_t)(text.size / 2)); /* four frames for each byte */
    PCRE2_SPTR subject = (PCRE2_SPTR)text.data;
    uint32_t options = PCRE2_NO_UTF_CHECK; /* checking the text at every search would be quadratic */
    int code = pcre2_match(pattern->code, subject, text.size, from, options, pattern->result, pattern->limits);
    if (code != PCRE2_ERROR_JIT_STACKLIMIT)
        return code;
    return pcre2_match(pattern->code, subject, text.size, from, options | PCRE2_NO_JIT, pattern->result,
                       pattern->limits);
}

oq_status oq_pattern_next(oq_pattern *pattern, oq_span text, oq_meter *meter, oq_match *match, oq_error *err) {
    for (size_t from = match->end; from <= text.size; from = oq_next_character(text, from)) {
        int code = search(pattern, text, from, meter);
        if (code == PCRE2_ERROR_NOMATCH)
            break;
        if (code == PCRE2_ERROR_CALLOUT)
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                           "a pattern cannot be matched against this text: it takes more than %d steps for each byte",
                           STEPS_PER_BYTE);
        if (code < 0) {
            oq_status status = fail_with_code(code, OQ_ERR_UNSUPPORTED, err);
            oq_add_context(err, "a pattern cannot be matched against this text");
            return status;
        }
        const PCRE2_SIZE *offsets = pcre2_get_ovector_pointer(pattern->result);
        if (!match->found || offsets[1] > match->end) {
            *match = (oq_match){offsets[0], offsets[1], true};
            return OQ_OK;
        }
    }
    *match = (oq_match){text.size, text.size, false};
    return OQ_OK;
}
