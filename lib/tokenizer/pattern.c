#include "lib/tokenizer/pattern.h"

#include <assert.h>
#include <limits.h>
#include <oniguruma.h>
#include <pthread.h>
#include <stdlib.h>

#include "lib/io/buffer.h"

/* Real patterns take a few tens of steps for each byte. */
enum { DEEPEST_GROUP = 32, STEPS_PER_BYTE = 1000, FREE_STEPS = 1 << 22, FREE_STACK_ENTRIES = 1 << 21 };

struct oq_pattern {
    OnigRegex regex;
    OnigRegion region;
    OnigMatchParam *limits;
    size_t n_callouts;
};

static OnigSyntaxType python_syntax;

static void initialize(void) {
    onig_initialize((OnigEncoding[]){ONIG_ENCODING_UTF8}, 1);
    onig_copy_syntax(&python_syntax, ONIG_SYNTAX_PYTHON);
    python_syntax.op2 |= ONIG_SYN_OP2_PLUS_POSSESSIVE_REPEAT | ONIG_SYN_OP2_PLUS_POSSESSIVE_INTERVAL; /* Python 3.11 */
}

static oq_status fail_with_code(int code, OnigErrorInfo *where, const char *lead, oq_error *err) {
    if (code == ONIGERR_MEMORY)
        return OQ_NO_MEMORY(err);
    OnigUChar reason[ONIG_MAX_ERROR_MESSAGE_LEN];
    onig_error_code_to_str(reason, code, where);
    return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s%s", lead, (const char *)reason);
}

oq_status oq_pattern_compile(oq_span source, oq_pattern_syntax syntax, oq_pattern **pattern, oq_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, initialize);
    OnigSyntaxType *const syntaxes[] = {[OQ_PATTERN_LITERAL] = ONIG_SYNTAX_ASIS,
                                        [OQ_PATTERN_REGEX] = ONIG_SYNTAX_ONIGURUMA,
                                        [OQ_PATTERN_PYTHON] = &python_syntax};
    oq_pattern *made = *pattern = calloc(1, sizeof *made);
    if (!made || !(made->limits = onig_new_match_param()))
        return OQ_NO_MEMORY(err);
    const OnigUChar *start = (const OnigUChar *)source.data;
    OnigOptionType options = syntax == OQ_PATTERN_PYTHON ? ONIG_OPTION_NONE : ONIG_OPTION_DONT_CAPTURE_GROUP;
    OnigErrorInfo where;
    int code =
        onig_new(&made->regex, start, start + source.size, options, ONIG_ENCODING_UTF8, syntaxes[syntax], &where);
    return code == ONIG_NORMAL ? OQ_OK : fail_with_code(code, &where, "", err);
}

void oq_pattern_free(oq_pattern *pattern) {
    if (!pattern)
        return;
    if (pattern->limits)
        onig_free_match_param(pattern->limits);
    onig_region_free(&pattern->region, 0);
    onig_free(pattern->regex);
    free(pattern);
}

bool oq_pattern_matches_start(const oq_pattern *pattern, const char *text) {
    const OnigUChar *start = (const OnigUChar *)text;
    return onig_match(pattern->regex, start, start + strlen(text), start, NULL, ONIG_OPTION_CHECK_VALIDITY_OF_STRING) >=
           0;
}

/* ---- Metering ----
 * Oniguruma's own limits count only backtracking, and start afresh at each search, so (?:(?=a*+)a)* passes them in
 * quadratic time. A metered pattern has a callout after each of its items, which counts the steps for the whole text.
 * ITEM leaves out what could do unbounded work between callouts, such as \1, or hide a bracket, such as a comment. */

#define CALLOUT "(?{step})"
#define ESCAPE "\\\\(?:[pPx]\\{[-\\w^ ]+\\}|u\\h{4}|x\\h\\h?|[dDhHsSwWbBAzZtnrfvae]|[^0-9A-Za-z])"
#define CLASS "(?<class>\\[\\^?+\\]?+(?:" ESCAPE "|(?!\\[:)\\g<class>|[^\\\\\\[\\]])*+\\])"
#define OPENING "\\((?:\\?(?:[:=!>]|<[=!]|i[:)])|(?![?*]))"
#define COUNT "\\{(?:[0-9]+(?:,[0-9]*)?|,[0-9]+)\\}"
#define ATOM "(?:" ESCAPE "|" CLASS "|[A-Za-z]{1,16}|(?!" COUNT ")[^\\\\\\[(*+?])"
#define ITEM "\\G(?:" OPENING "|\\||" ATOM "(?:(?:[*+?]|" COUNT ")[?+]?)?)"

static oq_status add_callouts(oq_span source, oq_pattern *items, oq_buffer *out, size_t *count, oq_error *err) {
    OQ_TRY(oq_buffer_append(out, CALLOUT, strlen(CALLOUT), err));
    int depth = 0;
    for (oq_match match = {0}; match.end < source.size; ++*count) {
        oq_span rest = oq_span_slice(source, match.end, source.size);
        OQ_TRY(oq_pattern_next(items, source, NULL, &match, err));
        if (!match.found)
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "the syntax %.*s is not supported",
                           (int)(rest.size <= 16 ? rest.size : oq_previous_character(rest, 17)), rest.data);
        depth += (*rest.data == '(' && !oq_span_starts_with(rest, OQ_SPAN("(?i)"))) - (*rest.data == ')');
        if (depth > DEEPEST_GROUP)
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "groups nested over %d deep are not supported", DEEPEST_GROUP);
        OQ_TRY(oq_buffer_append(out, rest.data, match.end - match.start, err));
        OQ_TRY(oq_buffer_append(out, CALLOUT, strlen(CALLOUT), err));
    }
    return OQ_OK;
}

oq_status oq_pattern_compile_metered(oq_span source, oq_pattern **pattern, oq_error *err) {
    oq_pattern *items;
    oq_buffer metered = {0};
    size_t n_callouts = 1;
    *pattern = NULL;
    oq_status status = oq_pattern_compile(OQ_SPAN(ITEM), OQ_PATTERN_REGEX, &items, err);
    if (status == OQ_OK)
        status = add_callouts(source, items, &metered, &n_callouts, err);
    if (status == OQ_OK)
        status = oq_pattern_compile((oq_span){metered.data, metered.size}, OQ_PATTERN_REGEX, pattern, err);
    if (status == OQ_OK)
        (*pattern)->n_callouts = n_callouts;
    oq_pattern_free(items);
    oq_buffer_free(&metered);
    return status;
}

typedef struct {
    oq_meter *meter;
    const OnigUChar *position;
} metering;

/* An item is a step, and so is each byte that it passed. */
static int count_steps(OnigCalloutArgs *args, void *context) {
    metering *m = context;
    const OnigUChar *position = onig_get_current_by_callout_args(args);
    m->meter->steps += 1 + (position > m->position ? (uint64_t)(position - m->position) : 0);
    m->position = position;
    return m->meter->steps > FREE_STEPS + STEPS_PER_BYTE * m->meter->text_bytes ? ONIG_ABORT : ONIG_CALLOUT_SUCCESS;
}

/* ---- Searching ---- */

#define CANNOT_MATCH "a pattern cannot be matched against this text: "

static oq_status search(oq_pattern *pattern, oq_span text, size_t from, oq_meter *meter, oq_match *match,
                        oq_error *err) {
    /* Oniguruma's offsets are ints, so it is shown the text from a little before `from`, and at most 2 GiB of it. */
    enum { LOOK_BEHIND = 1 << 20, MOST_ENTRIES = 1 << 30 };
    size_t skipped = from > LOOK_BEHIND ? from - LOOK_BEHIND : 0;
    size_t size = text.size - skipped < INT_MAX ? text.size - skipped : INT_MAX;
    const OnigUChar *start = (const OnigUChar *)text.data + skipped, *at = (const OnigUChar *)text.data + from;
    metering m = {meter, at};
    if (pattern->n_callouts) {
        assert(meter);
        meter->steps += pattern->n_callouts / 8; /* a search first clears some memory for each */
        onig_set_progress_callout_of_match_param(pattern->limits, count_steps);
        onig_set_callout_user_data_of_match_param(pattern->limits, &m);
    }
    /* The allowances grow with the text, so that one long match passes. */
    size_t entries = FREE_STACK_ENTRIES + 16 * size;
    onig_set_match_stack_limit_size_of_match_param(pattern->limits,
                                                   entries < MOST_ENTRIES ? (unsigned)entries : MOST_ENTRIES);
    onig_set_retry_limit_in_match_of_match_param(pattern->limits, 10000000 + 16 * size);
    int code = onig_search_with_param(pattern->regex, start, start + size, at, start + size, &pattern->region,
                                      ONIG_OPTION_NONE, pattern->limits);
    if (code == ONIG_ABORT)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, CANNOT_MATCH "it takes more than %d steps for each byte",
                       STEPS_PER_BYTE);
    if (code < ONIG_MISMATCH)
        return fail_with_code(code, NULL, CANNOT_MATCH, err);
    if (size == INT_MAX && (code == ONIG_MISMATCH || pattern->region.end[0] > INT_MAX - LOOK_BEHIND))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, CANNOT_MATCH "no match ends within 2 GiB of the last");
    *match = code == ONIG_MISMATCH ? (oq_match){text.size, text.size, false}
                                   : (oq_match){skipped + (size_t)code, skipped + (size_t)pattern->region.end[0], true};
    return OQ_OK;
}

oq_status oq_pattern_next(oq_pattern *pattern, oq_span text, oq_meter *meter, oq_match *match, oq_error *err) {
    oq_match last = *match;
    OQ_TRY(search(pattern, text, last.end, meter, match, err));
    if (!last.found || match->end > last.end)
        return OQ_OK;
    match->found = false;
    return last.end < text.size ? search(pattern, text, oq_next_character(text, last.end), meter, match, err) : OQ_OK;
}
