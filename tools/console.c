#include "tools/console.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define BAR_WIDTH 24

static volatile sig_atomic_t stop_signal;

static void on_signal(int number) {
    stop_signal = number;
}

int console_signal(void) {
    return stop_signal;
}

short_text format_duration(double seconds) {
    short_text result;
    long whole = (long)(seconds + 0.5);
    if (seconds < 9.95)
        snprintf(result.text, sizeof result.text, "%.1f s", seconds);
    else if (whole < 60)
        snprintf(result.text, sizeof result.text, "%ld s", whole);
    else if (whole < 3600)
        snprintf(result.text, sizeof result.text, "%ld min %02ld s", whole / 60, whole % 60);
    else
        snprintf(result.text, sizeof result.text, "%ld h %02ld min", whole / 3600, whole / 60 % 60);
    return result;
}

short_text format_bytes(double bytes) {
    short_text result;
    double unit = bytes >= 1e9 ? 1e9 : bytes >= 1e6 ? 1e6 : 1e3;
    snprintf(result.text, sizeof result.text, "%.1f %s", bytes / unit, unit == 1e9 ? "GB" : unit == 1e6 ? "MB" : "kB");
    return result;
}

void console_line(const char *program, const char *text) {
    char line[sizeof(oq_error) + 64];
    snprintf(line, sizeof line, "%s%s%s", program ? program : "", program ? ": " : "", text);
    for (char *c = line; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f)
            *c = '?';
    fprintf(stderr, "%s\n", line);
}

void console_clear(console *c) {
    if (c->bar_showing)
        fputs("\r\033[K", stderr);
    c->bar_showing = false;
}

static void draw_bar(console *c, double fraction, const char *status) {
    struct winsize size = {0};
    int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
    int width = columns >= 60 ? BAR_WIDTH : 0, room = columns - width - 4; /* a line that wraps cannot be redrawn */
    char bar[BAR_WIDTH + 1] = "";
    for (int i = 0; i < width; i++)
        bar[i] = i < fraction * width ? '#' : '.';
    fprintf(stderr, "\r%s%s%s %.*s\033[K", c->colour ? "\033[32m" : "", bar, c->colour ? "\033[0m" : "",
            room > 0 ? room : 0, status);
    c->bar_showing = true;
}

static void show_progress(console *c, const char *stage, double fraction) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    double now = (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
    if (strncmp(stage, c->stage, sizeof c->stage - 1) != 0 || fraction < c->first_fraction) {
        snprintf(c->stage, sizeof c->stage, "%s", stage);
        c->stage_started = now;
        c->last_shown = c->terminal ? now : now - 8; /* a log hears of a stage once it has lasted two seconds */
        c->first_fraction = fraction;
    }
    if (now - c->last_shown < (c->terminal ? 0.2 : 10))
        return;
    c->last_shown = now;
    char status[sizeof c->stage + 64];
    int length = snprintf(status, sizeof status, "%s: %d%%", c->stage, (int)(100 * fraction));
    if (fraction > c->first_fraction)
        snprintf(status + length, sizeof status - (size_t)length, ", about %s left",
                 format_duration((now - c->stage_started) * (1 - fraction) / (fraction - c->first_fraction)).text);
    if (c->terminal)
        draw_bar(c, fraction, status);
    else
        console_line(NULL, status);
}

static bool advance(void *context, const char *stage, double fraction) {
    console *c = context;
    if (!c->quiet)
        show_progress(c, stage, fraction);
    return !stop_signal;
}

static void note(void *context, const char *line) {
    console *c = context;
    console_clear(c);
    if (!c->quiet)
        console_line(NULL, line);
}

static void catch_signal(int number) {
    struct sigaction before,
        action = {.sa_handler = on_signal, .sa_flags = (int)SA_RESETHAND | SA_RESTART}; /* a second one is fatal */
    bool under_nohup = number == SIGHUP && sigaction(number, NULL, &before) == 0 && before.sa_handler == SIG_IGN;
    if (!under_nohup)
        sigaction(number, &action, NULL);
}

oq_progress console_open(console *c, bool quiet) {
    const char *term = getenv("TERM"), *no_colour = getenv("NO_COLOR");
    *c = (console){.quiet = quiet, .terminal = isatty(STDERR_FILENO) && !(term && strcmp(term, "dumb") == 0)};
    c->colour = !no_colour || !*no_colour;
    catch_signal(SIGINT);
    catch_signal(SIGTERM);
    catch_signal(SIGHUP);
    /* A closed log or a file-size limit then shows as a failed write, and the output is still cleaned up. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    /* The library reports a truncated input only if nobody else handles this, and MPI has installed a handler. */
    signal(SIGBUS, SIG_DFL);
    return (oq_progress){advance, note, c};
}
