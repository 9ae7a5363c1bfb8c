#include "tools/flags.h"

#include <assert.h>
#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#define MAX_NAME 64
#define FIRST_CODE 256 /* getopt's for the flags, beyond those of characters */

flag_table describe_flags(oq_command command, void *options) {
    flag_table table;
    table.count = oq_describe_options(command, options, table.flags, MOST_FLAGS);
    assert(table.count <= MOST_FLAGS);
    return table;
}

void add_flag(flag_table *table, oq_option flag) {
    assert(table->count < MOST_FLAGS);
    table->flags[table->count++] = flag;
}

bool refuse(oq_error *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    return false;
}

/* ---- Values ---- */

static bool read_integer(const oq_option *f, const char *text, const char *expected, int64_t *to, oq_error *err) {
    char *end;
    errno = 0;
    *to = strtoll(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || errno || (f->kind == OQ_TAKES_GROUP && *to == 0))
        return refuse(err, "%s takes %s, not '%s'", f->flag, expected, text);
    return true;
}

static bool read_real(const oq_option *f, const char *text, double *to, oq_error *err) {
    char *end;
    *to = strtod(text, &end);
    if (end == text || *end || !isfinite(*to) || *to < 0)
        return refuse(err, "%s takes a number that is not negative, not '%s'", f->flag, text);
    return true;
}

static bool read_bytes(const oq_option *f, const char *text, int64_t *to, oq_error *err) {
    static const char prefixes[] = "KMGT";
    char *unit;
    double bytes = strtod(text, &unit);
    const char *prefix = bytes > 0 && *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (prefix) {
        bool binary = *++unit == 'i';
        unit += binary;
        bytes *= pow(binary ? 1024 : 1000, (double)(prefix - prefixes) + 1);
    }
    if (!(bytes >= 1 && bytes < 1e18) || (*unit && strcasecmp(unit, "B") != 0))
        return refuse(err, "%s takes a size such as 500MB or 4GiB, not '%s'", f->flag, text);
    *to = (int64_t)bytes;
    return true;
}

static bool read_group(const oq_option *f, const char *text, int64_t *to, oq_error *err) {
    bool channel = strcmp(text, "channel") == 0 || strcmp(text, "-1") == 0; /* other quantizers say -1 */
    *to = channel ? OQ_GROUP_CHANNEL : OQ_AUTO;
    return channel || strcmp(text, "auto") == 0 ||
           read_integer(f, text, "auto, channel or a whole number above 0", to, err);
}

static bool read_value(const oq_option *f, const char *text, void *to, oq_error *err) {
    switch (f->kind) {
    case OQ_TAKES_INTEGER:
        return read_integer(f, text, "a whole number that is not negative", to, err);
    case OQ_TAKES_REAL:
        return read_real(f, text, to, err);
    case OQ_TAKES_GROUP:
        return read_group(f, text, to, err);
    case OQ_TAKES_BYTES:
        return read_bytes(f, text, to, err);
    default:
        *(const char **)to = text;
        return true;
    }
}

/* ---- Lists ---- */

/* Each list of omniq.h is laid out like this. */
typedef struct {
    void *values;
    size_t count;
} list;

static list list_of(const oq_option *f) {
    list items = {0};
    if (f->is_list || f->kind == OQ_TAKES_TEXTS)
        memcpy(&items, f->field, sizeof items);
    return items;
}

static bool append(const oq_option *f, const char *text, oq_error *err) {
    size_t size = f->kind < OQ_TAKES_INTEGER ? sizeof(char *) : sizeof(int64_t), count = list_of(f).count;
    char *values = reallocarray(list_of(f).values, count + 1, size);
    if (!values)
        return refuse(err, "out of memory");
    memcpy(f->field, &(list){values, count + 1}, sizeof(list));
    return read_value(f, text, values + count * size, err);
}

void free_lists(const flag_table *table) {
    for (const oq_option *f = table->flags; f < table->flags + table->count; f++)
        if (list_of(f).values) {
            free(list_of(f).values);
            memset(f->field, 0, sizeof(list)); /* an alias has the same field */
        }
}

/* Cuts the argument up where it lies. */
static bool read_commas(const oq_option *f, char *text, oq_error *err) {
    for (char *item = strsep(&text, ","); item; item = strsep(&text, ",")) {
        item += strspn(item, " ");
        for (char *end = item + strlen(item); end > item && end[-1] == ' ';)
            *--end = '\0';
        if (!*item)
            return refuse(err, "%s has an empty item; give values with one comma between them, and no spaces", f->flag);
        if (!append(f, item, err))
            return false;
    }
    return true;
}

static bool could_be_model(const char *name) {
    struct stat info;
    return stat(name, &info) == 0 ? S_ISDIR(info.st_mode) : strchr(name, '/') != NULL;
}

/* In `--calib a.txt MODEL`, a list has swallowed the model. */
static void recover_model(const flag_table *table) {
    const oq_option *likeliest = NULL;
    const char *model = NULL;
    for (const oq_option *f = table->flags; f < table->flags + table->count; f++) {
        list words = list_of(f);
        const char *last = !f->is_list && words.count > 1 ? ((const char **)words.values)[words.count - 1] : NULL;
        if (last && (!likeliest || could_be_model(last))) {
            likeliest = f;
            model = last;
        }
    }
    if (likeliest)
        memcpy(likeliest->field, &(list){list_of(likeliest).values, list_of(likeliest).count - 1}, sizeof(list));
    *(const char **)table->flags[0].field = model;
}

/* ---- Flags ---- */

typedef struct {
    char **argv;
    const flag_table *table;
    bool is_used[MOST_FLAGS];
    oq_error *err;
} parser;

static bool is_flag(const char *argument) {
    return argument && argument[0] == '-' && argument[1] && !isdigit((unsigned char)argument[1]) && argument[1] != '.';
}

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

/* What a peer means by that name, or else the flag that it abbreviates or is closest to. */
static const char *likeliest_flag(const flag_table *table, const char *name) {
    const char *nearest = "--help";
    size_t least = edit_distance(nearest, name);
    for (const oq_option *f = table->flags; f < table->flags + table->count; f++) {
        for (const char *const *peer = f->peer_names; peer && *peer; peer++)
            if (strcmp(name, *peer) == 0)
                return f->flag;
        size_t distance = strncmp(f->flag, name, strlen(name)) == 0 ? 1 : edit_distance(f->flag, name);
        if (f->flag[1] == '-' && distance < least) {
            nearest = f->flag;
            least = distance;
        }
    }
    return nearest;
}

static bool set_switch(const oq_option *f, oq_error *err) {
    oq_switch *state = f->field, wanted = f->kind == OQ_SETS_ON ? OQ_ON : OQ_OFF;
    const char *stem = f->flag + (wanted == OQ_ON ? strlen("--") : strlen("--no-"));
    if (*state != OQ_DEFAULT && *state != wanted)
        return refuse(err, "--%s and --no-%s contradict each other; give one", stem, stem);
    *state = wanted;
    return true;
}

/* The last of a flag's values counts. But two models are a mistake, and so are OmniQuant's two directories, one for
 * logs and one for the model, where we have only one. */
static bool set_text(const parser *p, const oq_option *f, const char *text) {
    const char **field = f->field;
    bool clashes = *field && f == p->table->flags;
    for (const oq_option *other = p->table->flags; *field && other < p->table->flags + p->table->count; other++)
        clashes |= other != f && other->field == field && p->is_used[other - p->table->flags] &&
                   (strstr(f->flag, "-dir") || strstr(other->flag, "-dir")) && strcmp(*field, text) != 0;
    if (clashes)
        return refuse(p->err, "both '%s' and '%s' were given as %s; give one", *field, text, f->placeholder);
    *field = text;
    return true;
}

static bool set_field(const parser *p, const oq_option *f, char *text) {
    if (f->is_list)
        return read_commas(f, text, p->err);
    switch (f->kind) {
    case OQ_SETS_TRUE:
        *(bool *)f->field = true;
        return true;
    case OQ_SETS_ON:
    case OQ_SETS_OFF:
        return set_switch(f, p->err);
    case OQ_TAKES_TEXT:
        return set_text(p, f, text);
    case OQ_TAKES_TEXTS:
        while (append(f, text, p->err)) {
            if (!p->argv[optind] || is_flag(p->argv[optind]))
                return true;
            text = p->argv[optind++];
        }
        return false;
    default:
        return read_value(f, text, f->field, p->err);
    }
}

/* getopt also takes abbreviations, which a typo or a later release's flag would turn into something else. */
static bool read_flag(parser *p, const char *argument, int code) {
    char name[MAX_NAME];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(argument, "="), argument);
    int index = (code == '?' || code == ':' ? optopt : code) - FIRST_CODE;
    if (index < 0 || strcmp(name, p->table->flags[index].flag) != 0)
        return refuse(p->err, "unknown flag %s; did you mean %s? --help lists them all", name,
                      likeliest_flag(p->table, name));
    const oq_option *f = &p->table->flags[index];
    if (code == '?')
        return refuse(p->err, "%s takes no value", f->flag);
    if (f->placeholder && (code == ':' || !*optarg || (is_flag(optarg) && !strchr(argument, '='))))
        return refuse(p->err, "%s needs a value: %s %s", f->flag, f->flag, f->placeholder);
    p->is_used[index] = true;
    return set_field(p, f, optarg);
}

bool parse_flags(int argc, char **argv, const flag_table *table, oq_error *err) {
    parser p = {.argv = argv, .table = table, .err = err};
    struct option known[MOST_FLAGS + 1] = {0};
    for (size_t i = 0; i < table->count; i++) {
        const oq_option *f = &table->flags[i];
        known[i] = (struct option){f->flag + strspn(f->flag, "-"), f->placeholder ? required_argument : no_argument,
                                   NULL, FIRST_CODE + (int)i};
    }
    for (optind = 0;;) { /* 0 makes getopt start afresh */
        char *argument = argv[optind ? optind : 1];
        for (char *c = argument; is_flag(argument) && *c && *c != '='; c++)
            *c = (char)(*c == '_' ? '-' : *c);
        /* In order and in silence. With -o as a long flag, a mistyped -output cannot mean -o utput. */
        int code = getopt_long_only(argc, argv, "-:", known, NULL);
        if (code == -1)
            break;
        if (!(code == 1 ? set_text(&p, table->flags, argument) : read_flag(&p, argument, code)))
            return false;
    }
    for (; optind < argc; optind++) /* after -- */
        if (!set_text(&p, table->flags, argv[optind]))
            return false;
    if (!*(const char **)table->flags[0].field)
        recover_model(table);
    return true;
}
