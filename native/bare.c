/* What init needs in place of libc: an entry point, and the two functions that compilers emit calls to.
 * A sanitizer build links libc instead. */
#include <stddef.h>

#if defined(__x86_64__)
__asm__(".text\n.globl _start\n_start: xor %ebp, %ebp\n and $-16, %rsp\n call main\n hlt");
#else
__asm__(".text\n.globl _start\n_start: mov x29, #0\n mov x30, #0\n bl main\n brk #0");
#endif

void *memcpy(void *to, const void *from, size_t size);
void *memset(void *to, int byte, size_t size);

/* Volatile, or the compiler would turn each loop into a call to the function that holds it. */
void *memcpy(void *to, const void *from, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((volatile char *)to)[i] = ((const char *)from)[i];
    return to;
}

void *memset(void *to, int byte, size_t size)
{
    for (size_t i = 0; i < size; i++)
        ((volatile char *)to)[i] = (char)byte;
    return to;
}
