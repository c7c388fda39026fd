/* What Python calls, through cffi and without the GIL. Functions return a count or -errno.
 * cffi reads this file too, so it holds declarations only. */

struct message {
    struct record record;
    int fd_count; /* -1 if descriptors were lost because the process has too many open */
    int fds[MAX_FDS];
};

/* Filled in place, so that Python finds what to clean up even if it is interrupted on return. */
struct launch {
    int socket, pidfd;  /* -1 until they exist */
    int status;         /* the launcher's exit status, as wait() gives it */
    struct record last; /* the latest record other than STARTED, or kind 0 */
};

/* "NAME:signature " for each operation, in the order of their numbers. */
const char *jailer_operations(void);

/* Starts the launcher, through `wrapper` (an argv, or NULL) if given, sends it the plan, and waits until
 * it has started init or failed. */
int jailer_launch(struct launch *launch, const char *plan, size_t size, const int *fds, int fd_count,
                  char **wrapper, char **environment);

/* The bytes of the library that library.c describes. */
const unsigned char *jailer_library(size_t *size);

int jailer_socketpair(int *ends);

/* If `wait` is set, sends everything or fails. Otherwise sends what fits in the socket's buffer. */
long jailer_send(int socket, const char *data, size_t size, const int *fds, int fd_count, int wait);

/* Never waits. Returns 0 at the end of the stream. */
long jailer_receive(int socket, struct message *message);

int jailer_landlock_abi(void);
