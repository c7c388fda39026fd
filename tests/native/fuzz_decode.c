/* For libFuzzer: whatever the bytes, the decoder stays within them, and what it accepts is safe to use. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "decode.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check_string(const char *text, size_t length, const char *start, const char *end)
{
    assert(text >= start && text + length < end && text[length] == '\0');
    size_t count = decode_list(text, length, NULL);
    const char **items = malloc((count + 1) * sizeof *items);
    assert(decode_list(text, length, items) == count);
    for (size_t i = 0; i < count; i++)
        assert(items[i] >= text && items[i] + strlen(items[i]) < text + length);
    free(items);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const char *start = (const char *)data;
    struct cursor cursor = {start, size};
    struct step step;
    bool whole = true;

    while (cursor.left > 0 && (whole = decode_step(&cursor, &step))) {
        assert(cursor.at + cursor.left == start + size);
        assert(step.header.operation < OPERATION_COUNT);
        assert(step.header.keep >= NO_SLOT && step.header.keep < SLOT_COUNT);
        for (int i = 0; step.signature[i]; i++) {
            if (step.signature[i] == 'f')
                assert(step.value[i] >= NO_SLOT && step.value[i] < SLOT_COUNT);
            if (step.signature[i] == 's' && step.value[i])
                check_string((const char *)step.value[i], step.size[i], start, cursor.at);
        }
    }
    assert(decode_check((struct cursor){start, size}) == whole);
    return 0;
}
