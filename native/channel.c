/* Sends and receives bytes and descriptors over a Unix socket. Both the caller and init use it. */
#include <errno.h>
#include <sys/socket.h>

#include "sys.h"
#include "wire.h"

union rights {
    struct cmsghdr header;
    char space[CMSG_SPACE(MAX_FDS * sizeof(int))];
};

long channel_send(int socket, const void *data, size_t size, const int *fds, int fd_count, int flags)
{
    union rights rights;
    struct iovec bytes = {(void *)data, size};
    struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1};
    long sent;

    if (fd_count < 0 || fd_count > MAX_FDS)
        return -EINVAL;
    if (fd_count > 0) {
        size_t length = (size_t)fd_count * sizeof(int);
        rights.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(length), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        __builtin_memcpy(rights.space + CMSG_LEN(0), fds, length);
        message.msg_control = &rights;
        message.msg_controllen = CMSG_LEN(length);
    }
    do
        sent = sys(SYS_sendmsg, socket, &message, flags | MSG_NOSIGNAL);
    while (sent == -EINTR);
    return sent;
}

/* `fds` has room for MAX_FDS. If the kernel could not deliver every descriptor, the bytes still
 * arrive, and `fd_count` is -1. */
long channel_receive(int socket, void *data, size_t size, int *fds, int *fd_count, int flags)
{
    union rights rights = {.header.cmsg_len = 0};
    struct iovec bytes = {data, size};
    struct msghdr message = {
        .msg_iov = &bytes, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    long received;

    *fd_count = 0;
    do
        received = sys(SYS_recvmsg, socket, &message, flags | MSG_CMSG_CLOEXEC);
    while (received == -EINTR);
    if (received < 0)
        return received;
    if (message.msg_controllen >= CMSG_LEN(0) && rights.header.cmsg_type == SCM_RIGHTS) {
        size_t length = rights.header.cmsg_len - CMSG_LEN(0);
        __builtin_memcpy(fds, rights.space + CMSG_LEN(0), length);
        *fd_count = (int)(length / sizeof(int));
    }
    if (message.msg_flags & MSG_CTRUNC) {
        while (*fd_count > 0)
            sys(SYS_close, fds[--*fd_count]);
        *fd_count = -1;
    }
    return received;
}
