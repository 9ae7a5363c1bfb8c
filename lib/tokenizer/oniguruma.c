#include "lib/tokenizer/oniguruma.h"

#include <ctype.h>

/* Unicode's White_Space and its complement, as the insides of a class. PCRE2's own \s also takes U+180E. */
#define SPACE "\\t-\\r \\x{85}\\x{a0}\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}\\x{205f}\\x{3000}"
#define NOT_SPACE                                                                                                      \
    "\\x{0}-\\x{8}\\x{e}-\\x{1f}!-\\x{84}\\x{86}-\\x{9f}\\x{a1}-\\x{167f}\\x{1681}-\\x{1fff}\\x{200b}-\\x{2027}"       \
    "\\x{202a}-\\x{202e}\\x{2030}-\\x{205e}\\x{2060}-\\x{2fff}\\x{3001}-\\x{10ffff}"

enum { DEEPEST_GROUP = 32 };

typedef struct {
    oq_span rest; /* what is still to be translated */
    oq_buffer *out;
    size_t atom; /* where in `out` the thing that a quantifier would repeat starts */
    size_t open_groups[DEEPEST_GROUP], depth;
    oq_error *err;
} translation;

static char peek(const translation *t, size_t ahead) {
    return (char)(ahead < t->rest.size ? t->rest.data[ahead] : '\0');
}

static size_t count_of(const translation *t, size_t from, int (*belongs)(int)) {
    size_t count = 0;
    while (belongs((unsigned char)peek(t, from + count)))
        count++;
    return count;
}

static oq_status replace(translation *t, size_t size, const char *with) {
    t->rest = oq_span_slice(t->rest, size, t->rest.size);
    return oq_buffer_append(t->out, with, strlen(with), t->err);
}

static oq_status copy(translation *t, size_t size) {
    OQ_TRY(oq_buffer_append(t->out, t->rest.data, size, t->err));
    return replace(t, size, "");
}

static oq_status refuse(const translation *t, size_t characters) {
    size_t size = 0;
    while (characters-- && size < t->rest.size)
        size = oq_next_character(t->rest, size);
    return OQ_FAIL(t->err, OQ_ERR_UNSUPPORTED, "the syntax %.*s is not supported", (int)size, t->rest.data);
}

static int is_name_character(int c) {
    return isalpha(c) || c == '_';
}

/* General categories have one or two letters. A longer name is taken for a script, which PCRE2 would otherwise widen
 * to the script's extensions; any other long name then fails to compile. */
static oq_status translate_property(translation *t) {
    size_t name = count_of(t, 3, is_name_character);
    if (peek(t, 2) != '{' || peek(t, 3 + name) != '}')
        return refuse(t, 4 + name);
    OQ_TRY(copy(t, 3));
    OQ_TRY(replace(t, 0, name > 2 ? "sc:" : ""));
    return copy(t, name + 1);
}

static oq_status translate_code(translation *t) {
    if (peek(t, 1) == 'u' && count_of(t, 2, isxdigit) >= 4) {
        OQ_TRY(replace(t, 2, "\\x{"));
        OQ_TRY(copy(t, 4));
        return replace(t, 0, "}");
    }
    size_t braced = count_of(t, 3, isxdigit);
    if (peek(t, 1) == 'x' && peek(t, 2) == '{' && peek(t, 3 + braced) == '}')
        return copy(t, 4 + braced);
    /* From \x80 on, Oniguruma means a byte and PCRE2 a character. */
    if (peek(t, 1) == 'x' && count_of(t, 2, isxdigit) >= 2 && peek(t, 2) < '8')
        return copy(t, 4);
    return refuse(t, 4);
}

static oq_status translate_escape(translation *t, bool in_class) {
    unsigned char letter = (unsigned char)peek(t, 1);
    switch (letter) {
    case 's':
        return replace(t, 2, in_class ? SPACE : "[" SPACE "]");
    case 'S':
        return replace(t, 2, in_class ? NOT_SPACE : "[^" SPACE "]");
    case 'h':
        return replace(t, 2, in_class ? "0-9A-Fa-f" : "[0-9A-Fa-f]");
    case 'v':
        return replace(t, 2, "\\x{b}");
    case 'p':
    case 'P':
        return translate_property(t);
    case 'u':
    case 'x':
        return translate_code(t);
    default:
        if (!letter || (letter < 0x80 && isalnum(letter) && !strchr("dDtnrfaeAzZ", letter)))
            return refuse(t, 2);
        return copy(t, oq_next_character(t->rest, 1));
    }
}

static oq_status translate_class(translation *t) {
    OQ_TRY(copy(t, peek(t, 1) == '^' ? 2 : 1));
    for (bool first = true; t->rest.size; first = false) {
        char next = peek(t, 0);
        if (next == ']' && !first)
            return copy(t, 1);
        if (next == '[' || (next == '&' && peek(t, 1) == '&'))
            return OQ_FAIL(t->err, OQ_ERR_UNSUPPORTED, "%s inside a class is not supported", next == '[' ? "[" : "&&");
        OQ_TRY(next == '\\' ? translate_escape(t, true) : copy(t, 1));
    }
    return OQ_OK;
}

static oq_status open_group(translation *t) {
    static const char *const same[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    /* Later in a pattern, the two engines give this flag different reach. */
    if (!t->out->size && oq_span_starts_with(t->rest, OQ_SPAN("(?i)")))
        return copy(t, 4);
    if (t->depth == DEEPEST_GROUP)
        return OQ_FAIL(t->err, OQ_ERR_UNSUPPORTED, "groups nested over %d deep are not supported", DEEPEST_GROUP);
    t->open_groups[t->depth++] = t->out->size;
    for (size_t i = 0; i < OQ_COUNT(same); i++)
        if (oq_span_starts_with(t->rest, (oq_span){same[i], strlen(same[i])}))
            return copy(t, strlen(same[i]));
    return peek(t, 1) == '?' || peek(t, 1) == '*' ? refuse(t, 4) : copy(t, 1);
}

static oq_status group_last_atom(translation *t) {
    size_t size = t->out->size - t->atom;
    OQ_TRY(replace(t, 0, "(?:)"));
    char *atom = t->out->data + t->atom;
    memmove(atom + 3, atom, size);
    atom[0] = '(', atom[1] = '?', atom[2] = ':';
    return OQ_OK;
}

/* {,n} means {0,n}. In {m,n}+ and {n}? the last sign is a second quantifier, not PCRE2's possessive or lazy mark. */
static oq_status translate_brace(translation *t) {
    size_t low = count_of(t, 1, isdigit);
    bool range = peek(t, 1 + low) == ',';
    size_t high = range ? count_of(t, 2 + low, isdigit) : 0, inside = low + range + high;
    if (low + high == 0 || peek(t, 1 + inside) != '}') {
        t->atom = t->out->size;
        return replace(t, 1, "\\{");
    }
    OQ_TRY(replace(t, 1, low ? "{" : "{0"));
    OQ_TRY(copy(t, inside + 1));
    return peek(t, 0) == '+' || (peek(t, 0) == '?' && !range) ? group_last_atom(t) : OQ_OK;
}

static oq_status translate_next(translation *t) {
    switch (peek(t, 0)) {
    case '(':
        return open_group(t);
    case ')':
        if (t->depth)
            t->atom = t->open_groups[--t->depth];
        return copy(t, 1);
    case '{':
        return translate_brace(t);
    case '*':
    case '+':
    case '?':
        return copy(t, 1);
    case '[':
        t->atom = t->out->size;
        return translate_class(t);
    case '\\':
        t->atom = t->out->size;
        return translate_escape(t, false);
    default:
        t->atom = t->out->size;
        return copy(t, oq_next_character(t->rest, 0));
    }
}

oq_status oq_translate_oniguruma(oq_span pattern, oq_buffer *out, oq_error *err) {
    translation t = {.rest = pattern, .out = out, .err = err};
    OQ_TRY(oq_buffer_reserve(out, pattern.size, err));
    while (t.rest.size)
        OQ_TRY(translate_next(&t));
    return OQ_OK;
}
