/* For the tools that read a tokenizer with no model around it. */
#ifndef OQ_TESTS_TEXT_FAMILY_H
#define OQ_TESTS_TEXT_FAMILY_H

#include "lib/tokenizer/source.h"

/* With the traits of the family that a config.json there names, if any. */
oq_tokenizer_source with_family(const char *path);

#endif
