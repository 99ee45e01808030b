/* The module `_store`. _store.pyi describes it. */
#include "store.h"

PyTypeObject *queue_type, *job_type, *rows_type, *policy_type, *visits_type;

static PyMethodDef METHODS[] = {
    {"decode_rows", decode_rows, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_store", .m_size = -1, .m_methods = METHODS};

PyMODINIT_FUNC PyInit__store(void) {
    PyObject *module = PyModule_Create(&MODULE);
    PyType_Spec *specs[] = {&QUEUE_SPEC, &JOB_SPEC, &ROWS_SPEC, &POLICY_SPEC, &VISITS_SPEC};
    PyTypeObject **types[] = {&queue_type, &job_type, &rows_type, &policy_type, &visits_type};
    for (size_t i = 0; module && i < sizeof specs / sizeof *specs; i++) {
        *types[i] = (PyTypeObject *)PyType_FromSpec(specs[i]);
        if (!*types[i] || PyModule_AddType(module, *types[i])) Py_CLEAR(module);
    }
    return module;
}
