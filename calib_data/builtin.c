#include "calib_data/builtin.h"

#define EMBED(name, path)                                                                                              \
    __asm__(".pushsection .rodata\n"                                                                                   \
            ".global " name ", " name "_size\n" name ": .incbin \"" path "\"\n"                                        \
            "1: .balign 4\n" name "_size: .long 1b - " name "\n"                                                       \
            ".popsection\n")

/* The build defines the archives' paths. */
EMBED("oq_builtin_text", OQ_BUILTIN_TEXT);
EMBED("oq_long_text", OQ_LONG_TEXT);
