/* The little that the C programs here need to know of SPIR-V. */
#pragma once
#include <stdint.h>

/* The name of a module's first entry point. */
static const char *entry_name(const uint32_t *code) {
    enum { HEADER_WORDS = 5, OP_ENTRY_POINT = 15 };
    const uint32_t *word = code + HEADER_WORDS;
    while ((*word & 0xFFFF) != OP_ENTRY_POINT) word += *word >> 16;
    return (const char *)(word + 3);
}
