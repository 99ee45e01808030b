/* The module `_store`. _store.pyi describes it. */
#include "store.h"

PyTypeObject *queue_type;

static PyMethodDef METHODS[] = {
    {"decode_rows", decode_rows, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_store", .m_size = -1, .m_methods = METHODS};

PyMODINIT_FUNC PyInit__store(void) {
    PyObject *module = PyModule_Create(&MODULE);
    PyType_Spec *specs[] = {&QUEUE_SPEC, &JOB_SPEC, &ROWS_SPEC};
    for (int i = 0; module && i < 3; i++) {
        PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(specs[i]);
        if (!type || PyModule_AddType(module, type)) Py_CLEAR(module);
        if (specs[i] == &QUEUE_SPEC) queue_type = type;
        else Py_XDECREF((PyObject *)type);
    }
    return module;
}
