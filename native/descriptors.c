/* jailer._base._descriptors: the type that owns a file descriptor, and the calls that make one.
 *
 * It is C because Python can raise KeyboardInterrupt between any call and the use of its result. Here a
 * descriptor has its owner before Python sees it. _descriptors.pyi describes each function. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <structmember.h>
#include <sys/socket.h>
#include <unistd.h>

#include "wire.h"

/* Channels are also in a ring, so that a fork can close them. They are made and closed with the GIL held,
 * which os.fork() holds too, so no fork gets one that is not in the ring. */
typedef struct descriptor {
    PyObject_HEAD
    int number;
    struct descriptor *previous, *next;
} descriptor;

static PyTypeObject *type;
static descriptor channels = {.previous = &channels, .next = &channels};

static PyObject *fail(long error)
{
    errno = (int)error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* Closes the number if it cannot be given an owner. */
static PyObject *wrap(int number, bool is_channel)
{
    descriptor *self = (descriptor *)PyType_GenericAlloc(type, 0);
    if (!self) {
        close(number);
        return NULL;
    }
    self->number = number;
    if (is_channel) {
        self->previous = &channels;
        self->next = channels.next;
        channels.next = self->next->previous = self;
    }
    return (PyObject *)self;
}

static PyObject *wrap_channels(const int *numbers, int count)
{
    PyObject *all = PyTuple_New(count);
    for (int i = 0; i < count; i++) {
        PyObject *one = wrap(numbers[i], true);
        if (all && one) {
            PyTuple_SetItem(all, i, one);
        } else {
            Py_XDECREF(one);
            Py_CLEAR(all);
        }
    }
    return all;
}

static int take_number(descriptor *self)
{
    int number = self->number;
    self->number = -1;
    return number;
}

static void shut(descriptor *self)
{
    int number = take_number(self);
    if (number >= 0 && self->next) {
        close(number);
    } else if (number >= 0) { /* the last close of a large file or a mount takes time */
        Py_BEGIN_ALLOW_THREADS
        close(number);
        Py_END_ALLOW_THREADS
    }
}

/* The type. */

static PyObject *new_descriptor(PyTypeObject *Py_UNUSED(cls), PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    return PyArg_ParseTuple(arguments, "") ? wrap(-1, true) : NULL;
}

static void free_descriptor(descriptor *self)
{
    shut(self);
    if (self->next) {
        self->next->previous = self->previous;
        self->previous->next = self->next;
    }
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *close_descriptor(descriptor *self, PyObject *Py_UNUSED(arguments))
{
    shut(self);
    Py_RETURN_NONE;
}

static PyObject *detach(descriptor *self, PyObject *Py_UNUSED(nothing))
{
    return PyLong_FromLong(take_number(self));
}

static PyObject *enter(descriptor *self, PyObject *Py_UNUSED(nothing))
{
    return PyLong_FromLong(self->number);
}

static PyObject *duplicate(descriptor *self, PyObject *Py_UNUSED(nothing))
{
    int copy = fcntl(self->number, F_DUPFD_CLOEXEC, 0);
    return copy < 0 ? fail(errno) : wrap(copy, self->next != NULL);
}

static int is_open(descriptor *self)
{
    return self->number >= 0;
}

static int lend_number(descriptor *self, Py_buffer *view, int flags)
{
    return PyBuffer_FillInfo(view, (PyObject *)self, &self->number, sizeof self->number, 0, flags);
}

static PyMethodDef methods[] = {
    {"close", (PyCFunction)close_descriptor, METH_NOARGS, NULL},
    {"detach", (PyCFunction)detach, METH_NOARGS, NULL},
    {"duplicate", (PyCFunction)duplicate, METH_NOARGS, NULL},
    {"__enter__", (PyCFunction)enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)close_descriptor, METH_VARARGS, NULL},
    {0},
};
static PyMemberDef members[] = {{"number", T_INT, offsetof(descriptor, number), READONLY, NULL}, {0}};
static PyType_Slot type_slots[] = {
    {Py_tp_new, new_descriptor}, {Py_tp_dealloc, free_descriptor}, {Py_tp_methods, methods},
    {Py_tp_members, members},    {Py_nb_bool, is_open},            {Py_bf_getbuffer, lend_number},
    {0},
};
static PyType_Spec spec = {"jailer._base._descriptors.Descriptor", sizeof(descriptor), 0, Py_TPFLAGS_DEFAULT, type_slots};

/* The functions. */

static PyObject *own(PyObject *Py_UNUSED(module), PyObject *arguments, PyObject *keywords)
{
    PyObject *opener = PyTuple_GetItem(arguments, 0);
    PyObject *rest = opener ? PyTuple_GetSlice(arguments, 1, PY_SSIZE_T_MAX) : NULL;
    PyObject *result = rest ? PyObject_Call(opener, rest, keywords) : NULL;
    long number = result ? PyLong_AsLong(result) : -1;

    Py_XDECREF(rest);
    Py_XDECREF(result);
    return PyErr_Occurred() ? NULL : wrap((int)number, false);
}

static PyObject *socket_pair(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    int ends[2];
    return socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0 ? fail(errno) : wrap_channels(ends, 2);
}

static PyObject *make_pipe(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int ends[2], reading;
    long uid, gid;

    if (!PyArg_ParseTuple(arguments, "pll", &reading, &uid, &gid))
        return NULL;
    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail(errno);
    const int ours_first[] = {ends[!reading], ends[reading]};
    fcntl(ours_first[0], F_SETFL, O_NONBLOCK);
    if (uid >= 0 && fchown(ends[0], (uid_t)uid, (gid_t)gid) < 0)
        errno = 0; /* a root without CAP_CHOWN; the pipe still works */
    return wrap_channels(ours_first, 2);
}

static PyObject *shut_down(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int socket, how;
    if (!PyArg_ParseTuple(arguments, "ii", &socket, &how))
        return NULL;
    shutdown(socket, how);
    Py_RETURN_NONE;
}

static PyObject *receive(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int socket, fds[MAX_FDS], count;
    struct record record;
    PyObject *inbox;

    if (!PyArg_ParseTuple(arguments, "iO!", &socket, &PyList_Type, &inbox))
        return NULL;
    long got = channel_receive(socket, &record, sizeof record, fds, &count, MSG_DONTWAIT);
    if (got == -EAGAIN)
        Py_RETURN_FALSE;
    PyObject *owners = count < 0 ? Py_NewRef(Py_None) : wrap_channels(fds, count);
    PyObject *message = Py_BuildValue("y#N", &record, (Py_ssize_t)(got < 0 ? 0 : got), owners);
    int error = message ? PyList_Append(inbox, message) : -1;
    Py_XDECREF(message);
    return error ? NULL : Py_NewRef(Py_True);
}

static PyObject *close_channels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    for (descriptor *each = channels.next; each != &channels; each = each->next)
        shut(each);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"own", (PyCFunction)(void (*)(void))own, METH_VARARGS | METH_KEYWORDS, NULL},
    {"socket_pair", socket_pair, METH_NOARGS, NULL},
    {"pipe", make_pipe, METH_VARARGS, NULL},
    {"shut_down", shut_down, METH_VARARGS, NULL},
    {"receive", receive, METH_VARARGS, NULL},
    {"close_channels", close_channels, METH_NOARGS, NULL},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_descriptors", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__descriptors(void);
PyMODINIT_FUNC PyInit__descriptors(void)
{
    PyObject *module = PyModule_Create(&definition);
    type = module ? (PyTypeObject *)PyType_FromSpec(&spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Descriptor", (PyObject *)type) < 0)
        Py_CLEAR(module);
    return module;
}
