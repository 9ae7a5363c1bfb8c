#include "tools/manual.h"

#include <stdio.h>
#include <string.h>

#define EXIT_STATUS "0 done, 1 the work failed, 2 the call or its input is wrong, 128+N signal N."

static const oq_option *end_of(const manual *m) {
    return m->table.flags + m->table.count;
}

void print_help(const manual *m) {
    printf("Usage: %s %s\n\n", m->name, m->usage);
    for (const oq_option *f = m->table.flags; f < end_of(m); f++)
        if (f->help)
            printf("  %s %-*s %s\n", f->flag, (int)(21 - strlen(f->flag)), f->placeholder ? f->placeholder : "",
                   f->help);
    printf("\nExamples:\n%sExit status: " EXIT_STATUS "\n", m->examples);
}

/* Ends the line. */
static void print_roff(const char *text, size_t length) {
    for (size_t i = 0; i < length && text[i]; i++)
        printf("%s%s%c", i == 0 || text[i - 1] == '\n' ? "\\&" : "", text[i] == '-' ? "\\" : "", text[i]);
    putchar('\n');
}

static void print_man_entry(const oq_option *f) {
    printf(".TP\n.BI ");
    for (const char *c = f->flag; *c; c++)
        printf("%s%c", *c == '-' ? "\\" : "", *c);
    printf(" \" %s\"\n", f->placeholder ? f->placeholder : "");
    print_roff(f->help, SIZE_MAX);
}

static void print_man(const manual *m) {
    printf(".TH %s 1 \"\" \"omniq %s\"\n.SH NAME\n%s \\- %s\n.SH SYNOPSIS\n.B %s\n", m->name, oq_version(), m->name,
           m->summary, m->name);
    print_roff(m->usage, strcspn(m->usage, "\n"));
    printf(".SH DESCRIPTION\n");
    print_roff(strstr(m->usage, "\n\n") + 2, SIZE_MAX);
    printf(".SH OPTIONS\n");
    for (const oq_option *f = m->table.flags; f < end_of(m); f++)
        if (f->help)
            print_man_entry(f);
    printf(".SH EXAMPLES\n.nf\n");
    print_roff(m->examples, strlen(m->examples) - 1);
    printf(".fi\n.SH EXIT STATUS\n" EXIT_STATUS
           "\n.SH SEE ALSO\nomniq\\-calibrate(1), omniq\\-eval(1), omniq\\-export(1), omniq\\-sweep(1). The whole "
           "manual, with the keys of the JSON results, is in share/doc/omniq under the installation's prefix.\n");
}

static void print_choices(const oq_option *f, const char *before, const char *after) {
    for (const char *const *choice = f->choices; choice && *choice; choice++)
        printf("%s%s%s", choice == f->choices ? before : " ", *choice, choice[1] ? "" : after);
}

static void print_bash(const manual *m) {
    printf("_%s() {\n  local words=\n  case $3 in\n", m->name);
    for (const oq_option *f = m->table.flags; f < end_of(m); f++)
        if (f->choices) {
            printf("    %s) ", f->flag);
            print_choices(f, "words='", "' ;;\n");
        }
    printf("  esac\n  [[ $2 != -* ]] || words='");
    for (const oq_option *f = m->table.flags; f < end_of(m); f++)
        printf(" %s", f->flag);
    printf("'\n  mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$2\")\n}\ncomplete -o default -F _%s %s\n",
           m->name, m->name);
}

/* Without what either shell would take for syntax. */
static void print_summary(const oq_option *f) {
    for (const char *c = f->help; c && *c && strncmp(c, " (", 2) != 0; c++)
        if (!strchr("'[]\\", *c))
            putchar(*c);
}

static void print_zsh(const manual *m) {
    printf("#compdef %s\n_arguments \\\n", m->name);
    for (const oq_option *f = m->table.flags; f < end_of(m); f++) {
        printf("  '%s[", f->flag);
        print_summary(f);
        putchar(']');
        if (f->choices)
            printf(":%s:", f->placeholder);
        else if (f->placeholder)
            fputs(f->kind < OQ_TAKES_INTEGER ? ":value:_files" : ":number: ", stdout);
        print_choices(f, "(", ")");
        printf("' \\\n");
    }
    printf("  '*:file:_files'\n");
}

static void print_fish(const manual *m) {
    for (const oq_option *f = m->table.flags; f < end_of(m); f++) {
        bool is_long = f->flag[1] == '-';
        printf("complete -c %s -%c %s", m->name, is_long ? 'l' : 's', f->flag + 1 + is_long);
        print_choices(f, " -xa '", "'");
        printf("%s -d '", f->placeholder ? " -r" : "");
        print_summary(f);
        printf("'\n");
    }
}

bool print_manual(const manual *m, const char *kind, oq_error *err) {
    if (strcmp(kind, "man") == 0)
        print_man(m);
    else if (strcmp(kind, "bash") == 0)
        print_bash(m);
    else if (strcmp(kind, "zsh") == 0)
        print_zsh(m);
    else if (strcmp(kind, "fish") == 0)
        print_fish(m);
    else
        return refuse(err, "--print takes man, bash, zsh or fish, not '%s'", kind);
    return true;
}
