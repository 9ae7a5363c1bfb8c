#include "tools/flags.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "lib/io/files.h"

#define MAX_NAME 64

typedef struct {
    char **next, **end;
    const flag_table *tables;
    size_t n_tables;
    const char **model;
} parser;

static size_t edit_distance(const char *a, const char *b) {
    size_t row[MAX_NAME + 1], length = strlen(b);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replace = diagonal + (*a != b[j - 1]), gap = 1 + (row[j] < row[j - 1] ? row[j] : row[j - 1]);
            diagonal = row[j];
            row[j] = replace < gap ? replace : gap;
        }
    }
    return row[length];
}

static oq_status find_flag(const parser *p, const char *argument, const flag **found, oq_error *err) {
    char name[MAX_NAME];
    int length = (int)strcspn(argument, "=");
    snprintf(name, sizeof name, "%.*s", length, argument);
    for (char *c = strchr(name, '_'); c; c = strchr(c, '_'))
        *c = '-';
    const char *nearest = "--help";
    for (const flag_table *table = p->tables; table < p->tables + p->n_tables; table++)
        for (const flag *f = table->flags; f < table->flags + table->count; f++) {
            *found = f;
            if (strcmp(name, f->name) == 0)
                return OQ_OK;
            if (f->name[1] == '-' && edit_distance(f->name, name) < edit_distance(nearest, name))
                nearest = f->name;
        }
    return OQ_FAIL(err, OQ_ERR_INPUT, "unknown flag %.*s; did you mean %s? --help lists them all", length, argument,
                   nearest);
}

static bool is_flag(const char *argument) {
    return argument[0] == '-' && argument[1] && !isdigit((unsigned char)argument[1]) && argument[1] != '.';
}

static oq_status read_integer(const flag *f, const char *value, const char *expected, oq_error *err) {
    char *end;
    errno = 0;
    long long number = strtoll(value, &end, 10);
    if (!isdigit((unsigned char)*value) || *end || errno || (f->kind == FLAG_GROUP && number == 0))
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s takes %s, not '%s'", f->name, expected, value);
    *(int64_t *)f->target = number;
    return OQ_OK;
}

static oq_status read_real(const flag *f, const char *value, oq_error *err) {
    char *end;
    double number = strtod(value, &end);
    if (end == value || *end || !isfinite(number) || number < 0)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s takes a number that is not negative, not '%s'", f->name, value);
    *(double *)f->target = number;
    return OQ_OK;
}

static oq_status read_bytes(const flag *f, const char *value, oq_error *err) {
    static const char prefixes[] = "KMGT";
    char *unit;
    double bytes = strtod(value, &unit);
    const char *prefix = bytes > 0 && *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) {
        bool binary = *++unit == 'i';
        unit += binary;
        bytes *= pow(binary ? 1024 : 1000, (double)(prefix - prefixes) + 1);
    }
    if (!(bytes >= 1 && bytes < 1e18) || (*unit && strcasecmp(unit, "B") != 0))
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s takes a size such as 500MB or 4GiB, not '%s'", f->name, value);
    *(int64_t *)f->target = (int64_t)bytes;
    return OQ_OK;
}

static oq_status read_group(const flag *f, const char *value, oq_error *err) {
    bool channel = strcmp(value, "channel") == 0 || strcmp(value, "-1") == 0; /* other quantizers say -1 */
    if (!channel && strcmp(value, "auto") != 0)
        return read_integer(f, value, "auto, channel or a whole number above 0", err);
    *(int64_t *)f->target = channel ? OQ_GROUP_CHANNEL : OQ_AUTO;
    return OQ_OK;
}

static oq_status add_word(word_list *list, const char *name, oq_error *err) {
    const char **names = reallocarray(list->names, list->count + 1, sizeof *names);
    if (!names)
        return OQ_NO_MEMORY(err);
    names[list->count++] = name;
    list->names = names;
    return OQ_OK;
}

static oq_status read_words(parser *p, const flag *f, const char *first, oq_error *err) {
    OQ_TRY(add_word(f->target, first, err));
    while (p->next < p->end && !is_flag(*p->next))
        OQ_TRY(add_word(f->target, *p->next++, err));
    return OQ_OK;
}

static oq_status read_single(const flag *f, const char *value, oq_error *err) {
    switch (f->kind) {
    case FLAG_INTEGER:
        return read_integer(f, value, "a whole number that is not negative", err);
    case FLAG_REAL:
        return read_real(f, value, err);
    case FLAG_GROUP:
        return read_group(f, value, err);
    case FLAG_BYTES:
        return read_bytes(f, value, err);
    default:
        *(const char **)f->target = value;
        return OQ_OK;
    }
}

/* Cuts the argument up where it lies. */
static oq_status read_list(const flag *f, char *text, oq_error *err) {
    value_list *list = f->target;
    size_t size = list->kind == FLAG_TEXT ? sizeof(char *) : sizeof(int64_t);
    for (char *item = strsep(&text, ","); item; item = strsep(&text, ",")) {
        item += strspn(item, " ");
        for (char *end = item + strlen(item); end > item && end[-1] == ' ';)
            *--end = '\0';
        if (!*item)
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "%s has an empty item; give values with one comma between them, and no spaces", f->name);
        char *values = reallocarray(list->values, list->count + 1, size);
        if (!values)
            return OQ_NO_MEMORY(err);
        list->values = values;
        OQ_TRY(read_single(&(flag){.name = f->name, .kind = list->kind, .target = values + list->count++ * size}, item,
                           err));
    }
    return OQ_OK;
}

static oq_status set_switch(const flag *f, oq_error *err) {
    oq_switch *target = f->target, wanted = f->kind == FLAG_ON ? OQ_ON : OQ_OFF;
    const char *stem = f->name + (f->kind == FLAG_ON ? strlen("--") : strlen("--no-"));
    if (*target != OQ_DEFAULT && *target != wanted)
        return OQ_FAIL(err, OQ_ERR_INPUT, "--%s and --no-%s contradict each other; give one", stem, stem);
    *target = wanted;
    return OQ_OK;
}

static oq_status set_model(const parser *p, const char *name, oq_error *err) {
    if (*p->model)
        return OQ_FAIL(err, OQ_ERR_INPUT, "both '%s' and '%s' were given as the MODEL; give one", *p->model, name);
    *p->model = name;
    return OQ_OK;
}

static oq_status read_flag(parser *p, const char *argument, oq_error *err) {
    const flag *f;
    OQ_TRY(find_flag(p, argument, &f, err));
    const char *equals = strchr(argument, '=');
    if (!f->placeholder) {
        if (equals)
            return OQ_FAIL(err, OQ_ERR_INPUT, "%s takes no value", f->name);
        if (f->kind != FLAG_SET)
            return set_switch(f, err);
        *(bool *)f->target = true;
        return OQ_OK;
    }
    const char *value = equals ? equals + 1 : p->next < p->end && !is_flag(*p->next) ? *p->next++ : "";
    if (!*value)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s needs a value: %s %s", f->name, f->name, f->placeholder);
    if (f->kind == FLAG_WORDS)
        return read_words(p, f, value, err);
    if (f->kind == FLAG_LIST)
        return read_list(f, (char *)value, err);
    return f->target == p->model ? set_model(p, value, err) : read_single(f, value, err);
}

static bool could_be_model(const char *name) {
    return oq_is_directory(name) || (strchr(name, '/') && !oq_is_file(name));
}

/* In `--calib a.txt MODEL`, a list has swallowed the model. */
static void recover_model(const parser *p) {
    word_list *likeliest = NULL;
    for (const flag_table *table = p->tables; table < p->tables + p->n_tables; table++)
        for (const flag *f = table->flags; f < table->flags + table->count; f++) {
            word_list *list = f->target;
            if (f->kind == FLAG_WORDS && list->count > 1 &&
                (!likeliest || could_be_model(list->names[list->count - 1])))
                likeliest = list;
        }
    if (!*p->model && likeliest)
        *p->model = likeliest->names[--likeliest->count];
}

oq_status parse_flags(int argc, char **argv, const flag_table *tables, size_t n_tables, const char **model,
                      oq_error *err) {
    parser p = {argv + 1, argv + argc, tables, n_tables, model};
    for (bool flags_ended = false; p.next < p.end;) {
        const char *argument = *p.next++;
        if (!flags_ended && strcmp(argument, "--") == 0)
            flags_ended = true;
        else
            OQ_TRY(!flags_ended && is_flag(argument) ? read_flag(&p, argument, err) : set_model(&p, argument, err));
    }
    recover_model(&p);
    return OQ_OK;
}
