/* The built-in calibration text, gzip-compressed. It is linked in, so that a command needs no other file. */
#ifndef OQ_CALIB_DATA_BUILTIN_H
#define OQ_CALIB_DATA_BUILTIN_H

#include <stdint.h>

/* The short passages, and the long documents. */
extern const unsigned char oq_builtin_text[], oq_long_text[];
extern const uint32_t oq_builtin_text_size, oq_long_text_size;

#endif
