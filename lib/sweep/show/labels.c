#include "lib/sweep/show/labels.h"

#include <math.h>

#include "lib/status.h"

/* In pixels. Labels are monospaced, so that their width is known whatever fonts the reader has. */
#define CELL 2.0
#define COLUMN_WIDTH 6.7
#define LABEL_HEIGHT 14.0
#define BESIDE 13.0 /* from a marker's centre; a label that is farther off gets a line to it */

#define MOST_COLUMNS ((size_t)20)

enum { LINE = 1, MARKER = 2, TEXT = 4 };

static size_t cell_at(double coordinate, size_t count) {
    return (size_t)fmin(fmax(coordinate / CELL, 0), (double)count - 1);
}

/* Adds `content` to the cells that the box touches, and returns what they held before. */
static unsigned cover(oq_label_map *map, oq_box box, unsigned content) {
    size_t rows = OQ_COUNT(map->cells), columns = OQ_COUNT(map->cells[0]);
    unsigned found = 0;
    for (size_t row = cell_at(box.top, rows); row <= cell_at(box.bottom, rows); row++)
        for (size_t column = cell_at(box.left, columns); column <= cell_at(box.right, columns); column++) {
            found |= map->cells[row][column];
            map->cells[row][column] |= content;
        }
    return found;
}

static unsigned cover_line(oq_label_map *map, oq_spot from, oq_spot to, unsigned content) {
    size_t steps = (size_t)hypot(to.x - from.x, to.y - from.y) + 1;
    unsigned found = 0;
    for (size_t i = 0; i <= steps; i++) {
        double share = (double)i / (double)steps;
        double x = from.x + share * (to.x - from.x), y = from.y + share * (to.y - from.y);
        found |= cover(map, (oq_box){x, y, x, y}, content);
    }
    return found;
}

/* As a cross, which leaves free the corners that a round marker does not reach. */
void oq_reserve_marker(oq_label_map *map, oq_spot centre, double radius) {
    double x = centre.x, y = centre.y, half = 0.6 * radius;
    cover(map, (oq_box){x - radius, y - half, x + radius, y + half}, MARKER);
    cover(map, (oq_box){x - half, y - radius, x + half, y + radius}, MARKER);
}

void oq_reserve_line(oq_label_map *map, oq_spot from, oq_spot to) {
    cover_line(map, from, to, LINE);
}

typedef struct {
    oq_box box;
    oq_spot lead_from, lead_to;
    bool has_lead;
    double cost;
} position;

/* Without a line, a label so near another marker could be taken for that one's. */
static bool is_ambiguous(const oq_label_map *map, oq_box box, oq_spot own) {
    size_t rows = OQ_COUNT(map->cells), columns = OQ_COUNT(map->cells[0]);
    for (size_t row = cell_at(box.top - BESIDE, rows); row <= cell_at(box.bottom + BESIDE, rows); row++)
        for (size_t i = cell_at(box.left - BESIDE / 2, columns); i <= cell_at(box.right + BESIDE / 2, columns); i++)
            if (map->cells[row][i] & MARKER &&
                hypot(((double)i + 0.5) * CELL - own.x, ((double)row + 0.5) * CELL - own.y) > BESIDE)
                return true;
    return false;
}

static double sign_of(double value) {
    return (value > 0) - (value < 0);
}

static position try_position(oq_label_map *map, oq_spot marker, double width, oq_spot direction, double distance) {
    double scale = 1 / hypot(direction.x, direction.y), dx = direction.x * scale, dy = direction.y * scale;
    oq_spot edge = {marker.x + dx * distance, marker.y + dy * distance};
    double left = edge.x + (sign_of(dx) - 1) * width / 2;
    double top = edge.y + ((fabs(dx) > fabs(dy) ? 0 : sign_of(dy)) - 1) * LABEL_HEIGHT / 2;
    position p = {.box = {left, top, left + width, top + LABEL_HEIGHT},
                  .lead_from = {marker.x + dx * 9, marker.y + dy * 9},
                  .lead_to = {edge.x - dx * CELL, edge.y - dy * CELL},
                  .has_lead = distance > BESIDE,
                  .cost = INFINITY};
    if (p.box.left < map->frame.left || p.box.right > map->frame.right || p.box.top < map->frame.top ||
        p.box.bottom > map->frame.bottom || (!p.has_lead && is_ambiguous(map, p.box, marker)))
        return p;
    unsigned under = cover(map, p.box, 0);
    unsigned crossed = cover_line(map, (oq_spot){marker.x + dx * BESIDE, marker.y + dy * BESIDE}, edge, 0);
    crossed |= cover_line(map, marker, edge, 0) & TEXT; /* neighbours' lines can meet close to their markers */
    if (!((under | crossed) & (MARKER | TEXT)))
        p.cost = distance + (under & LINE ? 60 : 0) + (crossed & LINE ? 35 : 0);
    return p;
}

void oq_print_label(FILE *out, oq_label_map *map, oq_spot marker, oq_span text, const char *class) {
    static const oq_spot directions[] = {{-1, 0}, {1, 0},  {-2, 1}, {2, -1}, {-1, 1}, {1, -1},  {-1, 2},  {1, -2},
                                         {0, 1},  {0, -1}, {1, 2},  {2, 1},  {1, 1},  {-1, -2}, {-2, -1}, {-1, -1}};
    static const double distances[] = {BESIDE, 21, 29, 38, 48, 60};
    double width = COLUMN_WIDTH * fmin((double)oq_count_columns(text), (double)MOST_COLUMNS);
    position best = {.cost = INFINITY};
    for (size_t far = 0; far < OQ_COUNT(distances); far++)
        for (size_t i = 0; i < OQ_COUNT(directions); i++) {
            position p = try_position(map, marker, width, directions[i], distances[far]);
            best = p.cost < best.cost ? p : best;
        }
    if (isinf(best.cost))
        return;
    cover(map, (oq_box){best.box.left - 4, best.box.top, best.box.right + 4, best.box.bottom - CELL}, TEXT);
    if (best.has_lead) {
        cover_line(map, best.lead_from, best.lead_to, TEXT);
        /* Twice as thick, or another line could slip between its cells. */
        cover_line(map, (oq_spot){best.lead_from.x + CELL, best.lead_from.y},
                   (oq_spot){best.lead_to.x + CELL, best.lead_to.y}, TEXT);
        fprintf(out, "<path class=\"lead\" d=\"M%.1f %.1fL%.1f %.1f\"/>", best.lead_from.x, best.lead_from.y,
                best.lead_to.x, best.lead_to.y);
    }
    fprintf(out, "<text class=\"%s\" x=\"%.1f\" y=\"%.1f\">", class, best.box.left, best.box.bottom - 3.3);
    oq_print_shortened(out, text, MOST_COLUMNS);
    fputs("</text>\n", out);
}
