#include "loops.h"

static PyObject *sorts_at_once(PyObject *module, PyObject *nothing) { return PyLong_FromLong(group_size()); }

static PyMethodDef functions[] = {
    {"column_means", column_means, METH_VARARGS, NULL},
    {"sketch", sketch, METH_VARARGS, NULL},
    {"estimate", estimate, METH_VARARGS, NULL},
    {"dots", dots, METH_VARARGS, NULL},
    {"correct", correct, METH_VARARGS, NULL},
    {"matmul", matmul, METH_VARARGS, NULL},
    {"normal", normal, METH_VARARGS, NULL},
    {"pool", pool, METH_VARARGS, NULL},
    {"pooled_backward", pooled_backward, METH_VARARGS, NULL},
    {"tile", tile, METH_VARARGS, NULL},
    {"sorts_at_once", sorts_at_once, METH_NOARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_compiled", NULL, 0, functions};

PyMODINIT_FUNC PyInit__compiled(void) { return PyModuleDef_Init(&definition); }
