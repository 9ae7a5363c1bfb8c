/* Prints what a model wrote. That can be anything, so control characters are not passed on to the terminal. */
#ifndef OQ_TOOLS_COLUMNS_H
#define OQ_TOOLS_COLUMNS_H

/* With its own line breaks, and one at the end. */
void print_passage(const char *text);

typedef struct {
    const char *heading, *text;
} passage;

/* In two wrapped columns, or one above the other if the terminal is narrow. */
void print_side_by_side(passage left, passage right);

#endif
