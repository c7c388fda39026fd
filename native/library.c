/* The entry point of the shared library with which the fork server confines its children.
 * Like init, the library needs no libc, so it loads into the Python of any image. */
#include "init.h"

__attribute__((visibility("default"))) int jailer_obey(int socket);

/* Closes everything but stdio, and runs the program that arrives on the socket. Returns 0 on success. */
int jailer_obey(int socket)
{
    keep_only(socket);
    slots[0] = (int)sys(SYS_dup, CONTROL_FD); /* a program closes its slots, and the socket must stay */
    return slots[0] < 0 || program_receive(CONTROL_FD) < 0 || !program_run();
}
