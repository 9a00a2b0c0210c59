#include "loops.h"

static PyMethodDef functions[] = {
    {"column_means", column_means, METH_VARARGS, NULL},
    {"sketch", sketch, METH_VARARGS, NULL},
    {"estimate", estimate, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_compiled", NULL, 0, functions};

PyMODINIT_FUNC PyInit__compiled(void) { return PyModuleDef_Init(&definition); }
